"""--skip-steps, --skip-spikes, and looking at what a step read."""

import json
import random

import numpy as np
import pytest

from treadle.run.checkpoint_tensors import read_shards

from support import assert_identical, job, logged, refused, relative_error, run, tiny_runs, weights, write_jsonl
from support.forking import Processes, command

BAD_STEP = 30
SHAPE = {"seq_len": 16, "batch_rows": 2, "steps": 36, "holdout": 0, "model.depth": 1}
FLAGS = [word for key, value in SHAPE.items() for word in ("--" + key.replace("_", "-"), value)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A repeating count, but for noise in the first row of the bad step."""
    path = tmp_path_factory.mktemp("spikes") / "count.jsonl"
    ids = [place % 50 for place in range(2000)]
    write_jsonl(path, [{"input_ids": ids}])
    start = job("quick", data=path, **SHAPE).stream.origins(BAD_STEP - 1)[0]["start"]
    ids[start + 1 : start + 16] = random.Random(0).choices(range(50), k=15)
    return write_jsonl(path, [{"input_ids": ids}])


def words(data, out, *flags):
    return ["train", "quick", "--data", data, *FLAGS, "--out", out, *flags]


@pytest.fixture(scope="module")
def skipping(data):
    out = data.parent / "skipping"
    said = run(*words(data, out, "--skip-spikes", "--keep-steps", BAD_STEP - 1, BAD_STEP)).err
    assert f"Step {BAD_STEP} was skipped, as its loss is" in said
    return out


def test_a_spike_is_logged_and_changes_nothing(skipping):
    assert logged(skipping, "skipped") == {BAD_STEP: True}
    before, after = (read_shards(skipping / f"checkpoints/step-{step}") for step in (BAD_STEP - 1, BAD_STEP))
    assert_identical({name: read() for name, read in after.items()}, {name: read() for name, read in before.items()})


def test_naming_the_step_does_the_same_also_in_a_branch_of_a_run_that_took_it(skipping, data, tmp_path):
    run(*words(data, tmp_path / "took", "--keep-steps", 28))
    assert relative_error(weights(tmp_path / "took"), weights(skipping)) > 1e-3
    for name, flags in (("named", ["--skip-steps", BAD_STEP]), ("found", ["--skip-spikes"])):
        run("train", "quick", "--from", tmp_path / "took/checkpoints/step-28", *flags, "--out", tmp_path / name)
        assert_identical(weights(tmp_path / name), weights(skipping))


@pytest.mark.slow
def test_a_resume_on_other_ranks_decides_alike(skipping, data, tmp_path):
    run(*words(data, tmp_path, "--skip-spikes", "--stop-after", BAD_STEP - 2))
    Processes(command, *words(data, tmp_path, "--skip-spikes"), ranks=2).succeed()
    assert logged(tmp_path, "skipped") == {BAD_STEP: True}
    assert relative_error(weights(tmp_path), weights(skipping)) < 1e-5


def test_a_step_that_the_run_does_not_take_is_refused(skipping, data, tmp_path):
    assert "has 36 steps" in refused(*words(data, tmp_path, "--skip-steps", 37))
    fork = skipping / f"checkpoints/step-{BAD_STEP}"
    assert "earlier checkpoint" in refused("train", "quick", "--from", fork, "--skip-steps", 3, "--out", tmp_path)


def test_data_show_gives_a_steps_rows_and_their_places(skipping, data):
    ids = json.loads(data.read_text())["input_ids"]
    shown = run("data", "show", skipping, "--step", BAD_STEP, "--json").out
    rows = [json.loads(line) for line in shown.splitlines()]
    assert [row["input_ids"] for row in rows] == [ids[row["start"] : row["stop"] - 1] for row in rows]
    assert [set(np.diff(row["input_ids"])) <= {1, -49} for row in rows] == [False, True]
    assert (
        f"Sequence 0: count, {data}, tokens {rows[0]['start']:,} to" in run("data", "show", skipping, "--step", 30).out
    )
    assert "has 36 steps" in refused("data", "show", skipping, "--step", 37)
    assert "not a run folder" in refused("data", "show", data, "--step", 1)
    assert "--kind would have no effect" in refused("data", "show", skipping, "--step", 1, "--kind", "text")


@pytest.mark.parametrize("name", ["chat", "writer", "encoder"])
def test_data_show_gives_the_tokens_that_the_step_counted(name, tmp_path):
    tiny_runs.prepare(tmp_path)
    run("train", *tiny_runs.words(name, tmp_path, steps=1), "--out", tmp_path / "run")
    shown = run("data", "show", tmp_path / "run", "--step", 1, "--json").out
    rows = [json.loads(line) for line in shown.splitlines()]
    assert all(row["source"] and row["text"] for row in rows)
    assert sum(len(row["input_ids"]) for row in rows) == logged(tmp_path / "run", "tokens")[1]
