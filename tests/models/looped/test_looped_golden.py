"""The looped model, fine-tuned by the chat recipe, against transformers' values. A new case is a new folder."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from treadle.ops.loss import log_probabilities
from treadle.ops.twins import slow_twins
from treadle.step import Trainer

from support import TESTS, assert_identical, job, relative_error, weights
from support.forking import Processes, join
from support.moe_case import tensors, whole

CASES = sorted(folder for folder in (TESTS / "golden" / "looped").iterdir() if folder.is_dir())
pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def expected(case):
    return json.loads((Path(case) / "expected.json").read_text())


def make_job(case, loops=None, **changes):
    """All the case's rows in each step, at a constant rate."""
    want, case = expected(case), Path(case)
    step = want["step"]
    return job(
        "chat",
        init=case / "model",
        data=case / "conversations.jsonl",
        **{key: want[key] for key in ("seq_len", "max_example_len", "template_kwargs")},
        batch_rows=len(tensors(case, "batch")["input_ids"]),
        loops=[loops or step["loops"]],
        optim={key: step[key] for key in ("lr", "eps", "weight_decay", "clip")}
        | dict(zip(("beta1", "beta2"), step["betas"], strict=True)),
        schedule={"warmup_steps": 0, "floor": 1},
        **{"steps": 2, "holdout": 0, "device": "cpu"} | changes,
    )


def packed_rows(made):
    rows = made.stream.stream.data
    return rows.take(np.arange(len(rows)))


def logprobs(model, batch):
    """In the golden form: of the token at each slot, and 0 where no token of its conversation precedes it."""
    hidden = model(batch).hidden
    assert hidden.isfinite().all()
    found = log_probabilities(hidden[:, :-1].flatten(0, 1), model.head(), batch.tokens[:, 1:].flatten())
    return torch.nn.functional.pad(found.view(len(batch), -1), (1, 0)) * (batch.positions > 0)


def check_step(case, **changes):
    want, trainer = expected(case), Trainer(make_job(case, **changes))
    step, limits, gradients = want["step"], want["tolerance"], tensors(case, "grads")
    trainer.backward(0)
    assert trainer.optimizer.gradients().keys() == gradients.keys()
    for name, got in trainer.optimizer.gradients().items():
        assert relative_error(whole(got), gradients[name]) <= limits["grad_rel"], name
    done = trainer.step(0)
    assert done.loss == pytest.approx(want["loss"][str(step["loops"])], abs=limits["loss_abs"])
    assert done.grad_norm == pytest.approx(step["grad_norm"], rel=limits["grad_norm_rel"])
    for name, after in tensors(case, "after_step").items():
        settled = (gradients[name] == 0) | (gradients[name].abs() >= limits["weight_grad_floor"])
        assert ((whole(trainer.layout.tensors()[name]) - after) * settled).abs().max() <= limits["weight_abs"], name
    assert trainer.backward(1).loss == pytest.approx(step["loss_after"], abs=limits["loss_abs"])


def test_golden_rows_and_weights(case):
    want, stored, made = expected(case), tensors(case, "batch"), make_job(case)
    rows = packed_rows(made)
    labels = torch.where(rows.weights > 0, rows.targets, -100).roll(1, 1)
    got = {"input_ids": rows.tokens, "labels": labels, "doc_ids": rows.documents, "position_ids": rows.positions}
    assert_identical(got, stored)
    reasons = list(want["dropped"].values())
    assert {why: n for why, n in made.facts["dropped"].items() if n} == {why: reasons.count(why) for why in reasons}
    assert (made.facts["targets"], made.model.parameter_count()) == (want["target_tokens"], want["parameters"])
    for folder in case.glob("model_*"):
        assert_identical(weights(folder), weights(case / "model"))


def test_golden_logprobs_and_losses(case):
    want = expected(case)
    for loops, loss in want["loss"].items():
        trainer = Trainer(make_job(case, int(loops)))
        got = logprobs(trainer.job.model, replace(packed_rows(trainer.job), loops=int(loops)))
        assert (got - tensors(case, "logprobs")[f"loops_{loops}"]).abs().max() <= want["tolerance"]["logprob_abs"]
        assert trainer.backward(0).loss == pytest.approx(loss, abs=want["tolerance"]["loss_abs"])


def test_golden_conversations_do_not_feel_each_other_or_the_padding(case):
    trainer = Trainer(make_job(case))
    rows, model = packed_rows(trainer.job), trainer.job.model
    edited = rows.documents <= 0
    other = replace(rows, tokens=torch.where(edited, (rows.tokens + 1) % model.vocab_size, rows.tokens))
    moved = (logprobs(model, other) - logprobs(model, rows)).abs()
    assert moved[edited].max() > 1e-3 and (moved * ~edited).max() <= 1e-6


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("together", [True, False], ids=["one microbatch", "a row at a time"])
def test_golden_step(case, together, recompute):
    check_step(case, recompute=recompute, micro_rows=len(tensors(case, "batch")["input_ids"]) if together else 1)


def test_golden_step_by_slow_twins(case):
    with slow_twins():
        check_step(case)


def test_golden_loss_in_bfloat16(case):
    want, got = expected(case), Trainer(make_job(case, precision="bf16")).backward(0).loss
    assert 0 < abs(got - want["loss"][str(want["step"]["loops"])]) < 1e-2


def on_two_ranks(case):
    join()
    for shard in (1, 2):
        for recompute in ("none", "all"):
            check_step(case, recompute=recompute, layout={"shard": shard})


@pytest.mark.slow
def test_golden_step_on_two_ranks_replicated_and_sharded(case):
    Processes(on_two_ranks, case, ranks=2).succeed()
