"""A command replaces only what it wrote."""

import os
import shutil
from pathlib import Path

import pytest

from treadle.errors import InputError
from treadle.storage.outputs import locked, writing_folder

from support import TESTS, every_recipe, refused, run, tiny_runs, weights

USERS_FILES = ("LICENSE", "results.json", ".notes", "older/model.safetensors")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_runs.prepare(tmp_path_factory.mktemp("data"))


def add_files(*folders):
    files = [folder / name for folder in folders for name in USERS_FILES]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    return files


def assert_kept(files):
    assert [file for file in files if not file.exists() or file.read_text() != "mine"] == []


@pytest.mark.parametrize("name", every_recipe.NAMES)
def test_a_users_files_outlast_every_command(name, data, tmp_path):
    out, exported = tmp_path / "run", tmp_path / "exported"
    words = ["train", *every_recipe.words(name, data), "--out", out, "--keep-last", 1]
    run(*words, "--stop-after", 1)
    run("export", out, "--out", exported)
    files = add_files(out, out / "model", out / "checkpoints", exported)
    add_files(out / "checkpoints" / "step-1")

    run(*words)
    run("export", out, "--out", exported)
    assert_kept(files)
    assert len([file for file in (out / "checkpoints").rglob("*") if file.name == "LICENSE"]) == 2
    assert weights(exported)


@pytest.mark.parametrize("flags", [(), ("--format", "bin")])
def test_a_users_files_outlast_preparing_again(flags, data, tmp_path):
    words = ("data", "prepare", data / "labels.csv", *flags, "--out", tmp_path / "out", "--tokenizer")
    run(*words, "bpe:300")
    before = (tmp_path / "out" / "tokenizer.json").read_text()
    files = add_files(tmp_path / "out")
    run(*words, "bpe:280")
    assert_kept(files)
    assert (tmp_path / "out" / "tokenizer.json").read_text() != before
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("name", ["labels.json", "tokenizer.json"])
def test_preparing_overwrites_neither_its_input_nor_a_lone_file(name, tmp_path):
    content = '[{"text": "one", "label": "a"}, {"text": "two", "label": "b"}]'
    (tmp_path / name).write_text(content)
    refused("data", "prepare", tmp_path / name, "--format", "bin", "--out", tmp_path)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == content


def test_an_edited_file_refuses_an_export_and_is_set_aside_by_a_run(data, tmp_path):
    out, exported = tmp_path / "run", tmp_path / "exported"
    words = ["train", *tiny_runs.words("dense", data, 2), "--out", out]
    run(*words, "--stop-after", 1)
    run("export", out, "--out", exported)
    for folder in (out / "model", exported):
        (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    run(*words)
    assert "0.5" in (out / "model" / "generation_config.json.kept-1").read_text()
    assert "generation_config.json would be overwritten" in refused("export", out, "--out", exported)
    assert "0.5" in (exported / "generation_config.json").read_text()


def test_the_releases_prepared_folder_is_replaced(data, tmp_path):
    out = shutil.copytree(TESTS / "stored" / "0.1" / "prepared", tmp_path / "prepared")
    before = (out / "tokens.bin").read_bytes()
    files = add_files(out)
    run("data", "prepare", data / "docs", "--out", out, "--tokenizer", "bytes")
    assert_kept(files)
    assert (out / "tokens.bin").read_bytes() != before


@pytest.mark.parametrize("content", ["", "[]", '{"files": 1}'])
def test_a_damaged_list_of_files_does_not_stop_a_run(content, data, tmp_path):
    words = ["train", *tiny_runs.words("dense", data, 2), "--out", tmp_path]
    run(*words, "--stop-after", 1)
    (tmp_path / "model" / ".treadle-files.json").write_text(content)
    files = add_files(tmp_path / "model")
    run(*words)
    assert_kept(files)


def test_a_report_replaces_only_a_report(tmp_path):
    stored = TESTS / "stored" / "0.1" / "run"
    (tmp_path / "index.html").write_text("mine")
    assert "is not an earlier report" in refused("report", stored, "--out", tmp_path / "index.html")
    assert_kept([tmp_path / "index.html"])
    (tmp_path / "report.html").write_text("<title>treadle: old</title>")
    run("report", stored, "--out", tmp_path / "report.html")
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_a_second_writer_is_refused(data, tmp_path):
    with locked(tmp_path / "out"):
        message = refused("data", "prepare", data / "story.txt", "--out", tmp_path / "out")
    assert "Another process is writing" in message and not os.listdir(tmp_path)


@pytest.mark.parametrize("failing_move", [1, 2, 3, 4])
def test_a_write_that_was_cut_short_never_opens_as_a_mixture_and_can_be_repeated(failing_move, tmp_path, monkeypatch):
    def write(text):
        with writing_folder(tmp_path / "out", lambda folder: []) as scratch:
            for name in ("config.json", "weights"):
                (scratch / name).write_text(text)

    write("old")
    moves = iter(range(1, 10))
    move = Path.replace

    def flaky_move(path, target):
        if next(moves) == failing_move:
            raise InputError("the disk has gone")
        return move(path, target)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="the disk has gone"):
        patch.setattr(Path, "replace", flaky_move)
        write("new")
    config = tmp_path / "out" / "config.json"
    assert not config.exists() or config.read_text() == (tmp_path / "out" / "weights").read_text()
    write("newer")
    assert config.read_text() == "newer"


@pytest.mark.parametrize("command", ["train", "export", "prepare", "report", "sweep"])
def test_a_url_is_not_taken_for_a_local_folder(command, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = {
        "train": ("train", "dense-tiny", "--data", data / "story.txt", "--steps", 1),
        "export": ("export", data / "base"),
        "prepare": ("data", "prepare", data / "story.txt"),
        "report": ("report", TESTS / "stored" / "0.1" / "run"),
        "sweep": ("sweep", "dense-tiny", "--data", data / "story.txt", "--steps", 1, "--vary", "seed=0,1"),
    }[command]
    assert "is a URL" in refused(*words, "--out", "memory://bucket/out.html")
    assert not os.listdir(tmp_path)
