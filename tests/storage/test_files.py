"""Outputs are written whole or not at all."""

import os

import pytest

from treadle.storage.files import read_text, replacing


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
