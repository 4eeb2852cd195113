"""What a resume takes from the run, and what from the command."""

import json
import tomllib

import pytest

from treadle.run.config_file import read_config
from treadle.settings import migration

from support import logged, refused, run, story, summary


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "story.txt").write_text(story(200), encoding="utf-8")
    flags = "--data story.txt --steps 8 --batch-rows 2 --optim.lr 0.02 --keep-steps 2 --keep-last 1 --log-every 1"
    run("train", "dense-tiny", *flags.split(), "--stop-after", 4)
    return tmp_path / "runs" / "dense-tiny"


def test_the_run_keeps_its_definition_and_checkpoints_but_not_its_cadence(stopped):
    given = json.loads((stopped / "record.json").read_text())["given"]
    assert "--optim.lr" in run("train", "dense-tiny").err
    assert summary(stopped)["steps"] == 8
    assert sorted(path.name for path in (stopped / "checkpoints").iterdir()) == ["step-2", "step-8"]
    assert list(logged(stopped)) == [1, 2, 3, 4, 8]
    assert tomllib.loads((stopped / "config.toml").read_text())["optim"]["lr"] == 0.02
    assert json.loads((stopped / "record.json").read_text())["given"] == given


def test_the_command_may_keep_more_checkpoints_and_those_that_were_kept_for_good_stay(stopped):
    run("train", "dense-tiny", "--keep-steps", 4)
    assert sorted(path.name for path in (stopped / "checkpoints").iterdir()) == ["step-2", "step-4", "step-8"]


@pytest.mark.parametrize(
    ("flags", "line"),
    [("--seed 5", "seed: 1337 -> 5"), ("--epochs 3", "steps: 8 -> "), ("--optim.name muon", '"adamw" -> "muon"')],
)
def test_a_change_to_the_definition_is_refused_with_the_difference(stopped, flags, line):
    assert line in refused("train", "dense-tiny", "--data", "story.txt", *flags.split())


def test_a_run_that_saves_nothing_takes_nothing_from_the_folder(stopped):
    assert "needs data" in refused("train", "dense-tiny", "--no-save")


def test_a_setting_that_an_older_run_lacks_takes_the_value_of_the_migration(stopped, monkeypatch):
    record = json.loads((stopped / "record.json").read_text())
    del record["definition"]["optim.beta1"]
    (stopped / "record.json").write_text(json.dumps(record | {"format_version": 1}))
    assert "optim.beta1: null -> 0.9" in refused("train", "dense-tiny")

    monkeypatch.setitem(migration.ADDED, 2, {"*": {"optim.beta1": 0.1}, "dense": {"optim.beta1": 0.7}})
    run("train", "dense-tiny")
    assert json.loads((stopped / "record.json").read_text())["definition"]["optim.beta1"] == 0.7


@pytest.mark.parametrize(
    ("version", "added"),
    [("format_version = 1", {"seed": 7, "cpu_precision": "fp32"}), ("format_version = 2", {}), ("", {})],
)
def test_only_a_config_file_of_an_older_version_is_migrated(version, added, tmp_path, monkeypatch):
    monkeypatch.setitem(migration.ADDED, 2, {"quick": {"seed": 7, "steps": 1}, "moe": {"ema": 0.9}})
    (tmp_path / "run.toml").write_text(f'{version}\nrecipe = "quick"\nsteps = 3\n')
    assert read_config(tmp_path / "run.toml") == {"recipe": "quick", "steps": 3} | added
