"""The two promises: programs written for a release still run, and runs that it stopped still finish as they would have.

Nothing under tests/release is ever edited. It is what users have.
"""

import csv
import json
import runpy
import shutil
import sys
import tomllib

import pytest

from treadle.recipes.registry import preset, recipe_of
from treadle.run.record import BY_CONTENT, read_record
from treadle.settings.values import changed, flatten

from support import TESTS, guide_data, logged, run, story, summary, write_ids
from support.relocating import PLACEHOLDER, relocate

RELEASES = sorted((TESTS / "release").glob("*/"))
FIRST = TESTS / "release" / "0.1"


def stopped_runs():
    for release in RELEASES:
        for name, expected in json.loads((release / "stopped" / "expected.json").read_text()).items():
            yield pytest.param(release, name, expected, id=f"{release.name}-{name}")


each_stopped_run = pytest.mark.parametrize(("release", "name", "expected"), list(stopped_runs()))


@pytest.fixture
def release():
    return FIRST


@pytest.fixture
def stopped(release, tmp_path, monkeypatch):
    folder = shutil.copytree(release / "stopped", tmp_path / "stopped")
    relocate(folder, PLACEHOLDER, str(folder))
    monkeypatch.chdir(folder)
    return folder


def assert_finishes(name, expected, *words):
    assert "after step 3" in run("train", *words).err
    # The loss of rl is a sum of terms that nearly cancel, so its rounding is not relative to it.
    assert list(logged(name).values()) == pytest.approx(expected["losses"], rel=1e-5, abs=1e-6)
    assert summary(name)["status"] == "done"
    assert summary(name)["eval"]["loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)


@each_stopped_run
def test_a_stopped_run_finishes_under_its_own_command_whatever_the_defaults(stopped, name, expected, monkeypatch):
    recipe = read_record(stopped / name / "record.json")["definition"]["recipe"]
    presets = recipe_of(preset(recipe)).presets
    defaults = {"seed": 99, "optim.beta1": 0.5, "optim.clip": 0.01, "schedule.floor": 0.9, "holdout": 0.3}
    monkeypatch.setitem(presets, recipe, changed(presets[recipe], defaults))
    assert_finishes(name, expected, *expected["command"].split())


@each_stopped_run
def test_a_stopped_run_finishes_from_its_config_file(stopped, name, expected):
    trust = ["--trust-remote-code"] if "recipe_file" in read_record(stopped / name / "record.json") else []
    assert_finishes(name, expected, f"{name}/config.toml", *trust)


@each_stopped_run
def test_a_stopped_run_finishes_when_the_command_names_only_its_folder(stopped, name, expected):
    recipe = expected["command"].split()[0]
    assert_finishes(name, expected, recipe, "--out", name, "--log-every", 1)


@each_stopped_run
def test_the_migration_gives_a_stopped_run_every_setting_of_today(release, name, expected):
    """A setting that fails here needs an entry in settings/migration.py."""
    definition = read_record(release / "stopped" / name / "record.json")["definition"]
    settings = preset(definition["recipe"])
    stored = {key for key in definition if not key.endswith(BY_CONTENT)}
    assert stored == {key for key in flatten(settings) if settings.defines_run(key)}


def run_program(path, *arguments):
    """The program's global names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(path), *arguments])
        return runpy.run_path(str(FIRST / path), run_name="__main__")


@pytest.mark.slow
def test_the_python_guide_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(guide_data.write(tmp_path))
    names = run_program("guides/python.py")
    assert names["summary"]["steps"] == 30
    assert "Did you mean 'steps'?" in capsys.readouterr().out
    assert (tmp_path / "story-model" / "model.safetensors").exists()
    assert logged("runs/quiet", "size")[10] > 0
    for name in ("two-tokens", "counting"):
        assert summary(f"runs/{name}")["status"] == "done"


def finish_in_runs(*names):
    """The guides open runs/RECIPE."""
    for name in names:
        run("train", f"{name}/config.toml")
        shutil.copytree(name, f"runs/{name}")


def test_the_writer_guide_runs(stopped):
    finish_in_runs("writer")
    reading = run_program("guides/writer.py")["reading"]
    assert reading.hidden.shape[-1] == 16
    assert all(logprob < 0 for logprob in reading.logprobs("Who?", " Ada"))


def test_the_chat_guide_runs(stopped, capsys):
    finish_in_runs("chat")
    talk = run_program("guides/chat.py")["talk"]
    assert [message["role"] for message in talk.messages] == ["user", "assistant"]
    assert capsys.readouterr().out == talk.messages[1]["content"] + "\n"


def test_the_encoder_guide_runs(stopped):
    finish_in_runs("encoder", "classifier")
    names = run_program("guides/encoder.py")
    assert names["vectors"].shape == (2, 16)
    assert len(names["labels"]) == 2
    assert {found["label"] for found in names["labels"]} <= set(guide_data.COMPLAINTS)


@pytest.mark.parametrize("name", ["own_block", "own_objective"])
def test_an_example_of_ones_own_part_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "story.txt").write_text(story(100), encoding="utf-8")
    run_program(f"examples/{name}.py", "data=story.txt", "out=run", "steps=8", "seq_len=16", "log_every=1")
    losses = logged("run")
    assert losses[8] < losses[1]


@pytest.mark.slow
def test_the_reader_and_writer_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(guide_data.write(tmp_path))
    with open("labels.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    with open("categories.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *rows])
    (tmp_path / "test.txt").write_text(story(40, seed=1), encoding="utf-8")

    flags = "--books story.txt --test-book test.txt --labelled categories.csv --scale 0.02"
    run_program("examples/reader_and_writer.py", *flags.split())
    printed = capsys.readouterr().out
    assert "Answers that changed: 0" in printed
    assert "Writing loss of the writer" in printed


def plan(name):
    return json.loads(run("plan", FIRST / "examples" / name, "--json").out)


def test_the_dense_config_file_plans_the_same_run():
    found = plan("moe-laptop-dense.toml")
    assert (found["steps"], found["parameters"]) == (1000, 1_146_240)


def test_the_mixture_config_file_plans_the_same_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = tomllib.loads((FIRST / "examples" / "web-mixture.toml").read_text())["mixture"]["sources"]
    for seed, folder in enumerate(sources.values()):
        (tmp_path / folder).mkdir(parents=True)
        write_ids(tmp_path / folder / "ids.jsonl", [4200] * 4, seed=seed)
    found = plan("web-mixture.toml")
    assert (found["steps"], found["parameters"]) == (3494, 746_605_568)
