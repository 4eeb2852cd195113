"""First steps against TRL's, however the step is cut."""

from pathlib import Path

import pytest

from treadle.ops import divergence
from treadle.step import Trainer

from support import job, logged, run
from support.forking import Processes, join
from support.post import assert_first_step, case_of, each_set

NAMES = ["distil_forward", "distil_reverse", "distil_jsd", "distil_warm"]
NARROW = {"seq_len": 128, "micro_rows": 1}


def assert_golden(folder, name, **changes):
    case = case_of(folder, name)
    models = {"init": str(folder / case["init"]), "teacher": str(folder / case["frozen"])}
    whole_file = {"data": [str(folder / case["data"])], "holdout": 0, "steps": 1, "batch_rows": 64}
    trainer = Trainer(job("distill", **models, **whole_file, **case["settings"], **changes))
    result = assert_first_step(folder, name, trainer)
    assert result.sums.counts["divergence"] == case["figures"]["targets"]
    return len(trainer.read(0))


@each_set
@pytest.mark.parametrize("name", NAMES)
def test_golden_first_step_in_one_microbatch_and_in_many_small_chunks(folder, name, monkeypatch):
    assert assert_golden(folder, name) == 1
    monkeypatch.setattr(divergence, "CHUNK", 7)
    assert assert_golden(folder, name, **NARROW) > 2


def golden_on_ranks(folder):
    join()
    for name in NAMES:
        assert_golden(Path(folder), name, **NARROW)
        assert_golden(Path(folder), name, **NARROW, **{"layout.shard": 2})


@each_set
def test_golden_first_steps_on_two_ranks_replicated_and_sharded(folder):
    Processes(golden_on_ranks, folder, ranks=2).succeed()


@each_set
def test_golden_step_from_the_command_line(folder, tmp_path):
    flags = ["--init", folder / "policy", "--teacher", folder / "teacher", "--data", folder / "chats.jsonl"]
    run("train", "distill", *flags, "--holdout", 0, "--steps", 1, "--batch-rows", 64, "--out", tmp_path)
    assert logged(tmp_path)[1] == pytest.approx(case_of(folder, "distil_forward")["loss"], abs=2e-5)
