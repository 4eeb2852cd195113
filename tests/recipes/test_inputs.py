"""What a run depends on is known by its content: a change is refused, and a move is not."""

import datetime
import json
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from support import chat, every_recipe, refused, run, story, summary, tiny_runs


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tiny_runs.prepare(tmp_path_factory.mktemp("originals"))
    shutil.copytree(tiny_runs.LOOPED, folder / "looped")
    return folder


@pytest.fixture
def inputs(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "inputs")


def command(name, inputs):
    words = [word.replace(str(tiny_runs.LOOPED), str(inputs / "looped")) for word in every_recipe.words(name, inputs)]
    return ["train", *words, "--out", inputs.parent / "run"]


def edit_text(file):
    text = file.read_text(encoding="utf-8")
    file.write_text(text.replace(" is ", " was ").replace(" the ", " a "), encoding="utf-8")


def edit_weights(file):
    tensors = load_file(file)
    tensors[min(tensors, key=lambda name: tensors[name].numel())].view(-1)[0] += 0.5
    save_file(tensors, file, {"format": "pt"})


def edit_config(file):
    config = json.loads(file.read_text())
    key = next(key for key in config if key in ("rms_norm_eps", "sliding_window") and config[key])
    file.write_text(json.dumps(config | {key: 2 * config[key]}))


def edit_tokenizer(file):
    content = json.loads(file.read_text(encoding="utf-8"))
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    file.write_text(json.dumps(content))


MODEL_EDITS = {"model.safetensors": edit_weights, "config.json": edit_config, "tokenizer.json": edit_tokenizer}


@contextmanager
def edited(file, edit):
    before = file.read_bytes()
    edit(file)
    assert file.read_bytes() != before
    yield
    file.write_bytes(before)


def edits_of(words, inputs):
    for path in (Path(word) for word in map(str, words) if word.startswith(str(inputs))):
        if path.is_file():
            yield path, edit_text
        else:
            yield from ((path / name, edit) for name, edit in MODEL_EDITS.items() if (path / name).exists())


@pytest.mark.parametrize("name", every_recipe.NAMES)
def test_a_changed_input_is_refused_on_resume_and_a_moved_one_is_not(name, inputs):
    words = command(name, inputs)
    run(*words, "--stop-after", 1)
    edits = list(edits_of(words, inputs))
    assert edits
    for file, edit in edits:
        with edited(file, edit):
            message = refused(*words)
        differs_from_teacher = file.name == "tokenizer.json" and "the same tokenizer as --init" in message
        assert "(by content)" in message or differs_from_teacher, file

    moved = inputs.rename(inputs.with_name("moved"))
    assert "after step 1" in run(*command(name, moved)).err
    scored = json.loads(run("eval", words[-1], "--json").out)
    assert scored["loss"] == pytest.approx(summary(words[-1])["eval"]["loss"], rel=1e-5)


def test_a_finished_run_whose_base_was_retrained_is_not_already_finished(inputs):
    words = command("chat", inputs)
    run(*words)
    chat.write_decoder(inputs / "base", seed=1)
    assert "init (by content)" in refused(*words)
    assert "init (by content)" in refused("eval", words[-1])


def test_a_tokenizer_that_was_learned_by_default_is_learned_again_alike(inputs):
    words = command("moe", inputs)
    words.remove("--tokenizer")
    words.remove("bpe:300")
    run(*words, "--stop-after", 1)
    config = words[-1] / "config.toml"
    run("train", config, "--out", inputs / "repeat")
    assert "vocab_size = 384" in config.read_text()  # with which the default would be bytes

    config.write_text(re.sub(r'tokenizer = "bpe:\d+"', "", config.read_text()))  # as 0.1 wrote it
    run("eval", words[-1])
    run(*words)
    assert summary(words[-1])["eval"] == summary(inputs / "repeat")["eval"]


def test_a_template_may_move_but_not_change(inputs):
    words = command("chat", inputs)
    (inputs / "a.jinja").write_text(chat.CHATML)
    run(*words, "--template", inputs / "a.jinja", "--stop-after", 1)
    (inputs / "b.jinja").write_text(chat.CHATML + "{% if tools %}Tools{% endif %}")
    assert "template (by content)" in refused(*words, "--template", inputs / "b.jinja")
    run(*words, "--template", (inputs / "a.jinja").rename(inputs / "c.jinja"))


def test_a_new_suffix_is_another_parse(tmp_path):
    rows = "".join(f"{n},{story(1, seed=n).strip()}\n" for n in range(100))
    (tmp_path / "a.txt").write_text("number,text\n" + rows, encoding="utf-8")
    words = ("train", "dense-tiny", "--steps", 1, "--holdout", 0, "--data")
    run(*words, tmp_path / "a.txt", "--out", tmp_path / "raw")
    table = (tmp_path / "a.txt").rename(tmp_path / "a.csv")
    assert "format (by content)" in refused(*words, table, "--out", tmp_path / "raw")
    run(*words, table, "--out", tmp_path / "table")
    texts = sum(len(story(1, seed=n).strip().encode()) for n in range(100))
    assert chat.facts(tmp_path / "table")["tokens"] == texts


def test_hdf5_keeps_the_tokenizer_that_wrote_it(inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    run("data", "prepare", "story.txt", "--out", "p", "--tokenizer", "bpe:300")
    written_with = Path("p/tokenizer.json").read_text()
    run("data", "prepare", "story.txt", "--out", "a.h5", "--tokenizer", "p")
    run("data", "prepare", "docs", "--out", "p", "--tokenizer", "bpe:300")
    Path("moved").mkdir()
    for name in ("a.h5", "a.tokenizer"):
        Path(name).rename(f"moved/{name}")
    words = ("train", "dense-tiny", "--steps", 1, "--data", "moved/a.h5")
    run(*words, "--out", "run")
    assert Path("run/model/tokenizer.json").read_text() == written_with
    assert "prepared with another tokenizer" in refused(*words, "--tokenizer", "p", "--out", "other")


def test_a_damaged_prepared_folder_is_refused(inputs):
    run("data", "prepare", inputs / "story.txt", "--out", inputs / "p", "--tokenizer", "bytes")
    file = inputs / "p" / "tokens.bin"
    file.write_bytes(bytes(file.stat().st_size))
    assert "tokens.bin is not as it was written" in refused("train", "quick", "--data", inputs / "p", "--no-save")


def test_shards_are_refused_by_a_model_of_another_tokenizer(inputs):
    words = command("classifier", inputs)
    run(*words)
    prepare = ("data", "prepare", inputs / "labels.csv", "--format", "bin", "--out", inputs / "shards", "--tokenizer")
    run(*prepare, "bpe:280")
    assert "prepared with another tokenizer" in refused("eval", words[-1], "--data", inputs / "shards")
    run(*prepare, words[-1] / "model")
    on_shards, on_text = (run("eval", words[-1], "--data", inputs / data).out for data in ("shards", "labels.csv"))
    assert on_shards.splitlines()[0] + " (includes training data)" == on_text.splitlines()[0]


def set_today(monkeypatch, day):
    class Clock(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2026, 1, day)

        @classmethod
        def today(cls):
            return datetime.date(2026, 1, day)

    monkeypatch.setattr("treadle.data.chat.templates.datetime", Clock)
    monkeypatch.setattr("treadle.recipes.building.date", Clock)


@pytest.mark.parametrize("name", ["chat", "dpo", "rl", "writer"])
def test_a_template_that_writes_the_date_keeps_the_day_on_which_the_run_began(name, inputs, monkeypatch):
    shutil.rmtree(inputs / "base")
    chat.write_decoder(inputs / "base", words=chat.tokenizer("{{ strftime_now('%b %d') }}" + chat.CHATML))
    words = command(name, inputs)
    if name == "writer":
        words += ["--item-layout", "chat"]
    set_today(monkeypatch, 30)
    run(*words, "--stop-after", 1)

    set_today(monkeypatch, 31)
    assert "Jan 31" in run("data", "show", inputs / "chats.jsonl", "--init", inputs / "base").out
    monkeypatch.setenv("TREADLE_CACHE", str(inputs.parent / "empty cache"))
    assert "Resuming" in run(*words).err
    assert "Jan 30" in run("data", "show", inputs.parent / "run", "--step", 2).out


def test_a_file_whose_name_is_not_utf8_can_be_mixed(inputs):
    file = (inputs / "lines.jsonl").rename(inputs / os.fsdecode(b"caf\xe9.jsonl"))
    words = ["train", "dense-tiny", "--data", file, inputs / "story.txt", "--steps", 1, "--batch-rows", 4]
    run(*words, "--mixture.weights", r"caf\xe9=1", "story=1", "--out", inputs.parent / "run")
    assert summary(inputs.parent / "run")["eval"]["sources"].keys() == {r"caf\xe9", "story"}
