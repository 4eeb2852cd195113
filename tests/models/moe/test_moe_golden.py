"""The mixture of experts against values from an independent implementation. A new case is a new folder."""

import contextlib

import pytest
import torch

from treadle.errors import SettingsError
from treadle.ops.twins import slow_twins
from treadle.step import Trainer

from support import relative_error
from support.forking import Processes, join
from support.moe_case import (
    CASES,
    FORWARD,
    assert_near,
    batch,
    by_layer,
    check_three_steps,
    check_variant,
    config,
    make_job,
    tensors,
)

pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def group_rows(case, variant=None):
    stored = config(case)
    return (stored["model"] | stored["variants"].get(variant, {}).get("model", {}))["qb_group_rows"]


def check_everything(case, cuts_a_group=lambda group: False, **changes):
    for variant in (None, *config(case)["variants"]):
        if cuts_a_group(group_rows(case, variant)):
            with pytest.raises(SettingsError, match=r"qb.group.rows"):
                Trainer(make_job(case, variant, **changes))
        elif variant:
            check_variant(Trainer(make_job(case, variant, **changes)), case, variant)
        else:
            check_three_steps(Trainer(make_job(case, **changes)), case)


@pytest.mark.parametrize("recompute", ["none", "all", "keep-dispatch"])
def test_golden_whole(case, recompute):
    check_everything(case, recompute=recompute, micro_rows=config(case)["data"]["rows"])


def test_golden_slow_twins(case):
    with slow_twins():
        check_everything(case)


@pytest.mark.parametrize("groups", [1, 3])
def test_golden_in_microbatches(case, groups):
    rows = groups * group_rows(case)
    check_everything(case, lambda group: rows % group != 0, micro_rows=rows)


def on_two_ranks(case):
    join()
    rows = config(case)["data"]["rows"]
    check_everything(case, lambda group: group == rows > 1)


@pytest.mark.slow
def test_golden_on_two_ranks(case):
    Processes(on_two_ranks, case, ranks=2).succeed()


@contextlib.contextmanager
def outputs_of(modules):
    seen = []
    hooks = [module.register_forward_hook(lambda _, __, output: seen.append(output)) for module in modules]
    yield seen
    for hook in hooks:
        hook.remove()


def test_golden_activations_and_statistics(case):
    stored, expected = config(case), tensors(case, "expected")
    for variant in (None, *stored["variants"]):
        trainer = Trainer(make_job(case, variant, micro_rows=stored["data"]["rows"]))
        model, body = trainer.job.model, trainer.job.model.model
        for step, key in enumerate([variant] if variant else ["step1", "step2", "step3"]):
            rows = batch(case, stored["variants"][variant]["batch"] if variant else key)
            routers = [block.mlp.router for block in body.layers]
            with outputs_of(routers) as routings, outputs_of([body.embed_gated_norm, *body.layers]) as stream:
                logits = model(rows).hidden.detach() @ model.lm_head.weight.detach().T
            choices, order = torch.stack([routing.choices for routing in routings]).sort()
            by_slot = {
                "logits": logits,
                "hidden": torch.stack([stream[0], *(output.hidden for output in stream[1:])]),
                "router_choices": choices,
                "router_scores": torch.stack([routing.scores for routing in routings]),
                "router_weights": torch.stack([routing.weights for routing in routings]).gather(-1, order),
            }
            for name, got in by_slot.items():
                if (want := expected.get(f"{key}.{name}")) is not None:
                    assert_near(got.detach()[..., rows.real, :], want[..., rows.real, :], FORWARD, f"{key}.{name}")
            done = trainer.step(step)
            if key == "step1":
                assert_near(
                    by_layer(trainer, done, "thresholds") / done.sums.tokens, expected["step1.qb_beta"], FORWARD, "beta"
                )
                for name in ("entropy", "balance", "z"):
                    want = expected[f"step1.router_{name}"]
                    assert_near([done.figures[f"router/{n}/{name}"] for n in range(len(want))], want, FORWARD, name)
                    assert_near(done.figures[f"router/{name}"], want.mean(), FORWARD, name)


def test_golden_with_newton_schulz_in_bfloat16(case):
    trainer = Trainer(make_job(case, optim={"ns_dtype": "bfloat16"}))
    trainer.step(0)
    before, want = tensors(case, "weights"), tensors(case, "weights_step1")
    for name, got in trainer.layout.tensors().items():
        assert relative_error(got.detach() - before[name], want[name] - before[name]) < 0.1, name
