"""First steps against TRL's, however the step is cut."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import treadle
from treadle.parallel import launch
from treadle.recipes.preference import kto
from treadle.step import Trainer

from support import job, logged, run
from support.accelerator import A100, as_accelerator
from support.forking import Processes
from support.post import assert_first_step, case_of, each_set

NAMES = ["dpo", "dpo_own_reference", "dpo_nll", "dpo_norm", "ipo", "simpo", "orpo", "kto", "kto_clamped"]
NAMES += ["reward", "reward_margin"]


def settings_of(folder, name):
    case = case_of(folder, name)
    records = len((folder / case["data"]).read_text().splitlines())
    settings = {"init": str(folder / case["init"]), "data": [str(folder / case["data"])], **case["settings"]}
    if case["frozen"]:
        settings["reference"] = str(folder / case["frozen"])
    return settings | {"holdout": 0, "steps": 1, "batch_rows": records}


def narrowest(folder, name):
    """Settings that leave room for little more than one pair in a microbatch."""
    tokens = json.loads((folder / "tokens.json").read_text())
    if name.startswith("kto"):
        longest = sum(max(len(record[part]) for record in tokens["unpaired"]) for part in ("prompt", "completion"))
    else:
        longest = max(len(2 * pair["prompt"] + pair["chosen"] + pair["rejected"]) for pair in tokens["pairs"])
    return {"seq_len": longest, "micro_rows": 1}


def assert_golden(folder, name, **changes):
    case = case_of(folder, name)
    trainer = Trainer(job("preference", **settings_of(folder, name), **changes))
    result = assert_first_step(folder, name, trainer)
    for figure, want in case["figures"].items():
        if figure.startswith("scores_"):
            figure, want = figure.replace("scores_", "reward_"), sum(want) / len(want)
        assert result.figures[figure] == pytest.approx(want, abs=1e-4), (name, figure)
    return trainer


@each_set
@pytest.mark.parametrize("name", NAMES)
def test_fault_36_golden_first_step_in_one_microbatch_and_in_many(folder, name):
    whole = assert_golden(folder, name, seq_len=2048)
    cut = assert_golden(folder, name, **narrowest(folder, name))
    assert len(whole.prepare(0, whole.read(0)).batches) == 1
    rows = len(cut.prepare(0, cut.read(0)).batches)
    assert rows > 2
    # A mean of the microbatches' means is right while all are equally full, so the last is also made a short one.
    assert_golden(folder, name, **narrowest(folder, name) | {"micro_rows": rows - 1})


def golden_on_ranks(folder):
    folder = Path(folder)
    launch.join(job("preference", **settings_of(folder, "simpo")).settings)
    assert dist.get_world_size() == 2
    for name in NAMES:
        assert_golden(folder, name, **narrowest(folder, name))
        assert_golden(folder, name, **narrowest(folder, name), **{"layout.shard": 2})
    launch.leave()


@each_set
def test_golden_first_steps_on_two_ranks_replicated_and_sharded(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))  # so that the ranks run the reference themselves
    ranks = Processes(golden_on_ranks, folder, ranks=2)
    assert ranks.wait() == [0, 0], ranks.output


@each_set
def test_golden_dpo_from_the_command_line(folder, tmp_path):
    flags = ["--init", folder / "policy", "--reference", folder / "reference", "--data", folder / "pairs.jsonl"]
    run("train", "dpo", *flags, "--holdout", 0, "--steps", 1, "--batch-rows", 64, "--out", tmp_path)
    assert logged(tmp_path)[1] == pytest.approx(case_of(folder, "dpo")["loss"], abs=2e-5)


@each_set
def test_kto_evaluates_a_set_with_the_golden_loss_and_z_of_a_step(folder, monkeypatch):
    monkeypatch.setattr(kto, "RECORDS_AT_ONCE", 2)
    trainer = Trainer(job("preference", **settings_of(folder, "kto")))
    attach = trainer.job.prepare.reference.attach
    figures = trainer.job.objective.summarize(trainer.job.measure(trainer.layout, trainer.job.stream.data, attach))
    case = case_of(folder, "kto")
    assert figures["loss"] == pytest.approx(case["loss"], abs=2e-5)
    assert figures["z"] == pytest.approx(case["figures"]["z"], abs=1e-4)


@each_set
def test_golden_ids_and_targets(folder):
    tokens = json.loads((folder / "tokens.json").read_text())
    for name, kind, sides in (("dpo", "pairs", ("chosen", "rejected")), ("kto", "unpaired", ("completion",))):
        rows = job("preference", **settings_of(folder, name)).stream.data
        for number, record in enumerate(tokens[kind]):
            row = rows.take(np.array([number]))
            assert row.tokens[0].tolist() == [token for side in sides for token in record["prompt"] + record[side]]
            assert row.targets[row.weights > 0].tolist() == [token for side in sides for token in record[side]]


@each_set
def test_golden_scores_of_a_reward_model(folder):
    figures = case_of(folder, "reward")["figures"]
    scores = list(treadle.load(folder / "reward").score(folder / "pairs.jsonl"))
    for side in ("chosen", "rejected"):
        assert [pair[f"{side}_score"] for pair in scores] == pytest.approx(figures[f"scores_{side}"], abs=1e-4)


@each_set
@pytest.mark.parametrize("name", ["dpo_nll", "kto", "reward_margin"])
def test_golden_first_step_on_the_branches_that_a_gpu_takes(folder, name):
    with as_accelerator(A100):
        assert_golden(folder, name, precision="fp32", compile=False, attention="plain")
        in_bf16 = Trainer(job("preference", **settings_of(folder, name), compile=False, attention="plain")).backward(0)
    assert in_bf16.loss == pytest.approx(case_of(folder, name)["loss"], rel=2e-2)
