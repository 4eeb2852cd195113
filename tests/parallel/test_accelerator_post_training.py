"""Preference training, reward models, distillation and reinforcement learning, on a CPU that passes for a GPU."""

import pytest
import torch

from treadle import loop
from treadle.ops.twins import slow_twins
from treadle.optim import loss_scale
from treadle.parallel import execution
from treadle.step import Trainer

from support import chat, job, logged, relative_error, tiny_runs
from support.accelerator import H100, RTX_4090, T4, as_accelerator, first_step

RECIPES = {
    "dpo": ("dpo", "pairs.jsonl", {}),
    "kto": ("kto", "pairs.jsonl", {}),
    "reward": ("reward", "pairs.jsonl", {}),
    "distill": ("distill", "chats.jsonl", {}),
    "on-policy": ("distill", "chats.jsonl", {"on_policy": True, "max_tokens": 3}),
    "rl": ("grpo", "chats.jsonl", {"reward": [tiny_runs.JUDGE], "group_size": 2, "max_tokens": 3, "kl_weight": 0.1}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_runs.prepare(tmp_path_factory.mktemp("post-training"))


def tiny_job(name, folder, **changes):
    recipe, data, settings = RECIPES[name]
    if recipe == "distill":
        settings = settings | {"teacher": folder / "teacher"}
    common = {"init": folder / "base", "data": folder / data, "steps": 1, "batch_rows": 4, "seq_len": 128}
    return job(recipe, **(common | {"eval_rows": 2, "log_every": 1} | settings | changes))


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(("card", "limit"), [(H100, 1e-1), (T4, 2e-2)], ids=["bf16", "fp16"])
def test_half_precision_takes_the_step_of_the_slow_twins(name, card, limit, folder):
    with as_accelerator(card):
        step = first_step(tiny_job(name, folder))
    with slow_twins():
        want = first_step(tiny_job(name, folder, precision="fp32"), like=step)
    assert step.loss == pytest.approx(want.loss, abs=limit / 10)
    assert 0 < relative_error(step.gradients, want.gradients) < limit
    assert {gradient.dtype for gradient in step.gradients.values()} == {torch.float32}


@pytest.mark.parametrize("name", ["dpo", "rl"])
def test_an_overflow_in_fp16_skips_an_update_and_the_run_goes_on(name, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**20)
    with as_accelerator(T4):
        summary = loop.train(tiny_job(name, folder, steps=8), tmp_path)
    assert summary["status"] == "done"
    assert 1 in logged(tmp_path, "skipped") and len(logged(tmp_path, "skipped")) < 8


@pytest.mark.slow
def test_shapes_that_change_with_every_step_need_few_graphs_under_recomputation(folder, tmp_path):
    """Pairs are packed anew in each step, and an evaluation's rows are as long as its pairs."""
    changes = {"steps": 6, "batch_rows": 7, "micro_rows": 2, "eval_rows": 8, "compile": True, "recompute": "all"}
    with as_accelerator(backend="eager") as compiler:
        loop.train(tiny_job("dpo", folder, attention="plain", **changes), tmp_path)
    assert compiler.frame_count <= 8


def test_flex_attention_is_left_out_if_the_teachers_heads_are_too_wide_for_the_card(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "proven", lambda kernels, *_, **__: kernels)  # a CPU cannot train with flex
    student = chat.write_decoder(tmp_path / "student", head_dim=16)
    chosen = {}
    for size in (32, 256):
        teacher = chat.write_decoder(tmp_path / f"teacher{size}", head_dim=size)
        with as_accelerator(RTX_4090):
            trainer = Trainer(tiny_job("distill", folder, init=student, teacher=teacher, compile=True))
        chosen[size] = trainer.layout.execution.kernels.attention
    assert chosen == {32: "flex", 256: "sdpa"}
