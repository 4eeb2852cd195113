"""Outputs are written whole or not at all, and never over something of the user's."""

import os

import pytest

from treadle.errors import InputError
from treadle.storage.files import check_destination, holds_only, read_text, replacing


def check(path):
    check_destination(path, "earlier shards", lambda folder: holds_only(folder, "*.bin", "labels.json"))


def test_a_destination_may_be_absent_empty_or_an_earlier_output(tmp_path):
    def never(path):
        return False

    check_destination(tmp_path / "absent", "anything", never)
    check_destination(tmp_path, "anything", never)
    (tmp_path / "a.bin").touch()
    (tmp_path / "labels.json").touch()
    check(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "labels.json"]


@pytest.mark.parametrize("name", ["notes.txt", ".git", "a.BIN"])
def test_a_destination_with_anything_else_is_refused(name, tmp_path):
    (tmp_path / "a.bin").touch()
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"holds more than earlier shards\. Give another --out"):
        check(tmp_path)


def test_a_file_is_refused_where_a_folder_is_written(tmp_path):
    (tmp_path / "a.bin").touch()
    with pytest.raises(InputError, match=r"a\.bin exists"):
        check(tmp_path / "a.bin")


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    def write(name, fail=False):
        with replacing(tmp_path / "out") as scratch:
            scratch.mkdir()
            (scratch / name).touch()
            if fail:
                raise KeyboardInterrupt

    write("first")
    with pytest.raises(KeyboardInterrupt):
        write("second", fail=True)
    assert os.listdir(tmp_path / "out") == ["first"]
    write("third")
    assert os.listdir(tmp_path / "out") == ["third"]
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_small_text_files_open_in_any_marked_encoding(encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes("é\r\nb\rc".encode(encoding))
    assert read_text(tmp_path / "a.txt") == "é\nb\nc"
