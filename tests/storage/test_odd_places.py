"""File names that are not UTF-8, and writes that find no room."""

import csv
import os
import resource

import pytest

from support import chat, refused, run, story, write_jsonl
from support.forking import Processes, command

LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat.write_decoder(tmp_path_factory.mktemp("places") / "model")


def test_data_may_have_any_name_and_a_model_may_not(tmp_path):
    data = tmp_path / f"{LATIN_1}.txt"
    data.write_text(story(100), encoding="utf-8")
    words = ["train", "dense-tiny", "--data", data, "--steps", 2, "--batch-rows", 2, "--eval-rows", 2, "--out"]
    run(*words, tmp_path / "run", "--stop-after", 1)
    assert "Resuming" in run("train", tmp_path / "run" / "config.toml").err
    run("report", tmp_path / "run", "--out", tmp_path / "page.html")

    assert r"caf\xe9: this path is not UTF-8" in refused(*words, tmp_path / LATIN_1)
    assert "not UTF-8" in refused("export", tmp_path / "run", "--out", tmp_path / LATIN_1)
    assert "not UTF-8" in refused("sample", (tmp_path / "run").rename(tmp_path / LATIN_1))


def with_small_files(words):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    command(*words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("export {model}", "exported"),
        ("export {model}", "exported.gguf"),
        ("score {model} --data {data}", "scores.jsonl"),
        ("data prepare {data} --tokenizer bytes", "prepared"),
        ("data prepare {data} --tokenizer bytes", "prepared.h5"),
    ],
)
def test_a_write_that_finds_no_room_names_its_place(words, name, model, tmp_path):
    data = write_jsonl(tmp_path / "lines.jsonl", ({"text": story(3, seed)} for seed in range(150)))
    words = [word.format(model=model, data=data) for word in words.split()]
    process = Processes(with_small_files, [*words, "--out", tmp_path / name])
    assert process.wait() == [1], process.output
    assert f"cannot write {tmp_path}" in process.output and name in process.output
    assert "Traceback" not in process.output and not (tmp_path / name).exists()


def test_reading_a_long_cell_leaves_the_programs_own_csv_limit(tmp_path):
    (tmp_path / "long.csv").write_text("text,label\n" + "word " * 40_000 + ",a\n")
    assert len(run("data", "show", tmp_path / "long.csv", "--json").out) > 200_000
    assert csv.field_size_limit() == 131_072
