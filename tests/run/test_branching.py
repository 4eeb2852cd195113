"""--from. The data is a count, so a row's tokens say exactly what it has read."""

import json
import shutil

import numpy as np
import pytest
import torch

import treadle
from treadle.analysis.logged_metrics import Mark, marks
from treadle.analysis.runs import find_runs
from treadle.recipes import building
from treadle.recipes.load_settings import load_settings
from treadle.run.checkpoint_tensors import read_shards
from treadle.storage.remote import locate_folder

from support import (
    TESTS,
    assert_identical,
    logged,
    refused,
    relative_error,
    run,
    story,
    summary,
    tiny_runs,
    weights,
    write_jsonl,
)
from support.forking import Processes, command
from support.relocating import PLACEHOLDER, relocate


def state(checkpoint):
    return {name: read() for name, read in read_shards(checkpoint).items()}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record(folder):
    return json.loads((folder / "record.json").read_text())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return tiny_runs.prepare(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def parent(inputs):
    """Eight steps with a learned tokenizer. The checkpoint of the fourth is kept."""
    out = inputs / "parent"
    shape = ["--tokenizer", "bpe:300", "--seq-len", 16, "--batch-rows", 4, "--eval-rows", 2]
    flags = ["--steps", 8, "--keep-steps", 4, "--log-every", 1]
    run("train", "quick", "--data", inputs / "story.txt", *shape, *flags, "--out", out)
    return out


@pytest.fixture(scope="module")
def fork(parent):
    return parent / "checkpoints" / "step-4"


@pytest.mark.parametrize("name", ["quick", "moe", "lora", "writer", "encoder", "classifier"])
def test_a_branch_with_nothing_changed_ends_as_its_parent(name, inputs, tmp_path):
    parent, branch = tmp_path / "parent", tmp_path / "branch"
    words = tiny_runs.words(name, inputs)
    run("train", *words, "--keep-steps", 2, "--log-every", 1, "--out", parent)
    before = files(parent)
    said = run("train", words[0], "--from", parent / "checkpoints/step-2", "--out", branch).err
    assert "after step 2, with nothing changed" in said
    assert_identical(state(branch / "checkpoints/step-4"), state(parent / "checkpoints/step-4"))
    assert_identical(weights(branch), weights(parent))
    assert logged(branch) == {step: logged(parent)[step] for step in (3, 4)}
    assert summary(branch)["tokens"] == summary(parent)["tokens"]
    assert files(parent) == before


@pytest.mark.slow
def test_on_other_ranks_it_ends_the_same_to_rounding(parent, fork, tmp_path):
    Processes(command, "train", "quick", "--from", fork, "--layout.shard", 2, "--out", tmp_path, ranks=2).succeed()
    assert relative_error(weights(tmp_path), weights(parent)) < 1e-5


def test_another_rate_begins_with_the_parents_loss_and_scales_the_other_rates(parent, fork, tmp_path):
    said = run("train", "quick", "--from", fork, "--optim.lr", 0.0125, "--out", tmp_path).err
    assert "optim.lr: 0.025 -> 0.0125" in said
    assert logged(tmp_path)[5] == logged(parent)[5]
    assert logged(tmp_path)[6] != logged(parent)[6]
    assert logged(tmp_path, "lr/embedding")[5] == logged(parent, "lr/embedding")[5] / 2
    described = record(tmp_path)["parent"]
    assert (described["run"], described["checkpoint"], described["step"]) == (str(parent), str(fork), 4)
    assert "optim.lr: 0.025 -> 0.0125" in described["changes"]


def test_a_longer_run_from_the_plateau_is_the_run_that_was_that_long_from_the_start(parent, fork, inputs, tmp_path):
    treadle.train("quick", from_=fork, steps=12, out=tmp_path / "branch")
    shape = {"tokenizer": "bpe:300", "seq_len": 16, "batch_rows": 4}
    treadle.train("quick", data=inputs / "story.txt", steps=12, out=tmp_path / "whole", **shape)
    assert_identical(weights(tmp_path / "branch"), weights(tmp_path / "whole"))


def test_a_branch_on_other_data_keeps_the_tokenizer_and_outlives_its_parent(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    (tmp_path / "more.txt").write_text(story(seed=1).upper())
    words = ["train", "quick", "--from", copy, "--data", tmp_path / "more.txt", "--steps", 12, "--optim.lr", 0.01]
    words += ["--seq-len", 32, "--model.rope-theta", 50_000, "--ema", 0.5]
    run(*words, "--out", tmp_path / "whole")
    run(*words, "--out", tmp_path / "stopped", "--stop-after", 9)
    shutil.rmtree(copy)
    moved = (tmp_path / "stopped").rename(tmp_path / "moved")
    run(*words, "--out", moved, "--stop-after", 10)
    assert "optim.lr: 0.01 -> 0.02" in refused(*words, "--out", moved, "--optim.lr", 0.02)
    run("train", "quick", "--out", moved)
    assert_identical(state(moved / "checkpoints/step-12"), state(tmp_path / "whole/checkpoints/step-12"))
    assert record(moved)["fingerprints"]["tokenizer"] == record(parent)["fingerprints"]["tokenizer"]
    model = treadle.load(moved).model.config
    assert (model.rope_theta, model.context_length) == (50_000, 32)
    assert treadle.evaluate(moved)["loss"] == pytest.approx(summary(moved)["eval"]["loss"])


def test_a_branch_ships_its_parents_best_step_only_if_nothing_changed(inputs, tmp_path):
    parent = tmp_path / "parent"
    words = ["--tokenizer", "bytes", "--seq-len", 16, "--batch-rows", 2, "--eval-rows", 2, "--eval-every", 1]
    words += ["--steps", 4, "--optim.lr", 5, "--keep-best", "--keep-steps", 3]
    run("train", "quick", "--data", inputs / "story.txt", *words, "--out", parent)
    assert summary(parent)["model"]["step"] < 3
    run("train", "quick", "--from", parent / "checkpoints/step-3", "--out", tmp_path / "same")
    assert_identical(weights(tmp_path / "same"), weights(parent))
    run("train", "quick", "--from", parent / "checkpoints/step-3", "--steps", 5, "--out", tmp_path / "longer")
    assert summary(tmp_path / "longer")["model"]["step"] >= 3


@pytest.mark.parametrize("scheme", ["file://", "memory://"])
def test_checkpoints_that_lie_elsewhere_are_found_and_not_inherited(scheme, fork, tmp_path):
    first, second, place = tmp_path / "first", tmp_path / "second", locate_folder(f"{scheme}{tmp_path}/place")
    run("train", "quick", "--from", fork, "--checkpoints", place, "--stop-after", 5, "--out", first)
    before = files(place)
    run("train", "quick", "--from", place / "step-5", "--out", second)
    assert files(place) == before
    assert_identical(weights(second), weights(fork.parents[1]))


@pytest.mark.parametrize("name", ["quick", "chat"])
def test_a_branch_of_a_run_of_the_release_ends_as_the_release_does(name, tmp_path):
    stopped = shutil.copytree(TESTS / "release/0.1/stopped", tmp_path / "stopped")
    relocate(stopped, PLACEHOLDER, str(stopped))
    expected = json.loads((stopped / "expected.json").read_text())[name]
    run("train", name, "--from", stopped / name, "--out", tmp_path / "branch")
    assert list(logged(tmp_path / "branch").values()) == pytest.approx(expected["losses"][3:], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 3], "would end at step 3"),
        (["--steps", 4], "would end at step 4"),
        (["--stop-after", 2], "counts from the parent's start"),
        (["--optim.name", "adamw"], "--optim.name is adamw, but the parent has muon"),
        (["--model.depth", 1], "the shape of model/"),
        (["--tokenizer", "bytes"], "The tokenizer is not that of"),
        (["--tokenizer", "bpe:400"], "--tokenizer is bpe:400"),
        (["--init", "other"], "Leave one out"),
        (["--minutes", 1], "--minutes cannot time a branch"),
    ],
)
def test_what_a_branch_cannot_change_is_refused_before_its_folder_is_made(flags, message, fork, tmp_path):
    assert message in refused("train", "quick", "--from", fork, *flags, "--out", tmp_path / "branch")
    assert not (tmp_path / "branch").exists()


def test_a_wrong_parent_is_refused(parent, fork, tmp_path):
    out = ["--out", tmp_path / "branch"]
    assert "does not exist" in refused("train", "quick", "--from", tmp_path / "typo", *out)
    assert "use --init" in refused("train", "quick", "--from", parent / "model", *out)
    assert "is a run of quick" in refused("train", "dense", "--from", parent, *out)
    assert "Give a new --out" in refused("train", "quick", "--from", parent, "--out", parent)
    assert f"--from {parent}" in refused("train", "quick", "--steps", 9, "--out", parent)
    run("train", "quick", "--from", fork, "--stop-after", 5, *out)
    assert "fork (by content)" in refused("train", "quick", "--from", parent / "checkpoints/step-8", *out)


def test_a_classifier_cannot_go_on_with_other_labels(inputs, tmp_path):
    for name, labels in (("old", "ab"), ("new", "bc")):
        write_jsonl(tmp_path / f"{name}.jsonl", ({"text": story(1, n), "label": labels[n % 2]} for n in range(40)))
    run("train", *tiny_runs.words("classifier", inputs, 1), "--data", tmp_path / "old.jsonl", "--out", tmp_path / "a")
    flags = ["--data", tmp_path / "new.jsonl", "--steps", 2, "--out", tmp_path / "b"]
    assert "is trained on ['a', 'b']" in refused("train", "classifier", "--from", tmp_path / "a", *flags)


def test_a_sweep_branches_at_each_point_and_is_drawn_from_the_fork(parent, fork, tmp_path):
    run("sweep", "quick", "--from", fork, "--vary", "optim.lr=0.025,0.01", "--out", tmp_path / "sweep")
    losses = [logged(folder) for folder in (tmp_path / "sweep").iterdir() if folder.is_dir()]
    assert [of_run[5] for of_run in losses] == [logged(parent)[5]] * 2
    assert "parent at step 4" in run("compare", parent, tmp_path / "sweep").out
    assert Mark(4, "fork") in marks(find_runs([tmp_path / "sweep"]))


class Counting:
    """Sources a, b and c of 640 different ids each, and runs on them that are planned far beyond their stop."""

    def __init__(self, folder):
        self.folder = folder
        self.runs = 0
        for number, name in enumerate("acb"):
            write_jsonl(folder / f"{name}.jsonl", [{"input_ids": list(range(1000 * number, 1000 * number + 641))}])

    def data(self, names):
        return [f"{name}={self.folder / name}.jsonl" for name in names]

    def train(self, first, last, **changes):
        """The run's folder, and the inputs of its steps from `first` to `last`."""
        self.runs += 1
        out = self.folder / f"run-{self.runs}"
        treadle.train("quick", out=out, stop_after=last, **changes)
        return out, self.read(first, last, out / "config.toml")

    def read(self, first, last, recipe="quick", **changes):
        stream = building.build(load_settings(recipe, changes)).stream
        batches = [stream.rows(step, 0, stream.size(step)) for step in range(first, last)]
        return torch.cat([batch.tokens.flatten() for batch in batches]).tolist()


SHAPE = {"seq_len": 4, "batch_rows": 8, "steps": 400, "holdout": 0, "model.depth": 1, "keep_best": None}
EVEN = {"mixture": {"weights": {"a": 1, "b": 1}, "block_rows": 24}}


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    return Counting(tmp_path_factory.mktemp("counting"))


@pytest.fixture(scope="module", params=[{}, EVEN], ids=["plain", "mixture"])
def counted(request, counting):
    return counting.train(0, 5, data=counting.data("ab"), **SHAPE, **request.param)


def first_repeat(ids):
    seen = set()
    for place, value in enumerate(ids):
        if value in seen:
            return place
        seen.add(value)
    return len(ids)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"batch_rows": 3},
        {"seed": 7},
        {"seq_len": 2},
        {"mixture.weights": {"a": 3, "b": 1}, "mixture.block_rows": 8},
        {"data": "a", "mixture.weights": {}, "mixture.block_rows": 2048},
        {"data": "cab", "mixture.weights": {}, "mixture.block_rows": 2048},
        {"data": "ca", "mixture.weights": {"a": 1, "c": 1}, "mixture.block_rows": 8},
    ],
    ids=str,
)
def test_a_source_that_stays_is_read_to_its_end_before_any_of_it_repeats(changes, counting, counted):
    parent, before = counted
    if "data" in changes:
        changes = changes | {"data": counting.data(changes["data"])}
    after = counting.read(5, 200, from_=parent, **changes)
    of_a = [value for value in before + after if value < 1000]
    assert first_repeat(of_a) == 640


def test_longer_rows_repeat_nothing_while_unread_ones_are_left(counting, counted):
    parent, before = counted
    read = set(before)
    unread = [start for start in range(0, 640, 8) if not read & set(range(start, start + 8))]
    after = [value for value in counting.read(5, 60, from_=parent, seq_len=8) if value < 1000]
    assert sorted(after[: 8 * len(unread) : 8]) == unread


def test_a_source_keeps_its_place_through_a_chain_of_branches_that_leaves_it_out(counting, counted):
    first, ids = counted
    plain = {"mixture.weights": {}, "mixture.block_rows": 2048}
    second, more = counting.train(5, 8, from_=first, data=counting.data("bc"), batch_rows=4, **plain)
    third, most = counting.train(8, 10, from_=second, data=counting.data("ab"), seq_len=2)
    ids = ids + more + most + counting.read(10, 400, from_=third)
    for low in (0, 2000):
        assert first_repeat([value for value in ids if low <= value < low + 1000]) == 640


def test_a_length_in_tokens_counts_the_parents(counted):
    assert treadle.plan("quick", from_=counted[0], tokens=5 * 32 + 7 * 64, seq_len=8)["steps"] == 12


def test_a_stage_that_has_begun_stays_begun_in_a_longer_run(counting):
    mixture = {"weights": {"a": 1, "b": 0}, "stages": {"50%": {"b": 1}}, "block_rows": 8}
    parent, _ = counting.train(0, 3, data=counting.data("ab"), mixture=mixture, **SHAPE | {"steps": 4})
    assert np.min(counting.read(3, 10, from_=parent, steps=100)) >= 1000
