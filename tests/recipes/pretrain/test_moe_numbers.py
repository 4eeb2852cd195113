"""Worked numbers of the mixture-of-experts recipe: the heuristic, sizes, FLOPs, optimizer and tagged evaluation."""

import math

import pytest
import torch

from treadle.models.moe.model import body_flops
from treadle.models.parameters import Role
from treadle.objectives.tags import as_metrics, summarize_sets
from treadle.objectives.tokens import TokenObjective
from treadle.ops.device import peak_flops
from treadle.ops.updates import sphere_step
from treadle.optim.newton_schulz import MUONH_ROUNDS, newton_schulz
from treadle.optim.rules import AdamH, AdamW, MuonH
from treadle.recipes.load_settings import load_settings
from treadle.recipes.pretrain.heuristic import derive_shape
from treadle.run.config_file import to_toml
from treadle.settings.values import flatten
from treadle.step import Trainer

from support import job
from support.moe_case import CASES, make_job

SMALLEST = {"budget": 3.82e17, "seq_len": 4096}


def digits(value, count):
    return float(f"{value:.{count}g}")


@pytest.mark.parametrize(
    ("budget", "width", "seq_len", "shape", "flops", "rows", "steps", "lr", "adam_lr", "beta2", "eps"),
    [
        (3.82e17, 512, 4096, (6, 4, 1), 88_375_296, 32, 10_993, 0.0097997, 0.0022615, 0.999000, 1.014e-15),
        (2.81e18, 768, 4096, (8, 6, 1), 211_353_600, 128, 8_453, 0.011833, 0.0027306, 0.996006, 8.896e-16),
        (1.16e19, 1024, 4096, (11, 8, 2), 456_687_616, 128, 16_149, 0.0087758, 0.0020252, 0.996006, 1.230e-15),
        (3.46e19, 1280, 4096, (13, 10, 2), 768_368_640, 256, 14_315, 0.0095729, 0.0022091, 0.992028, 1.158e-15),
        (1e18, 1024, 8192, (11, 8, 2), 642_318_336, 32, 1_980, 0.018696, 0.0043144, 0.998001, 4.305e-16),
        (1e21, 2560, 8192, (26, 20, 5), 6_146_949_120, 512, 12_929, 0.010389, 0.0023975, 0.968491, 1.100e-15),
    ],
)
def test_the_heuristic(budget, width, seq_len, shape, flops, rows, steps, lr, adam_lr, beta2, eps):
    planned = job("moe", budget=budget, seq_len=seq_len, model={"hidden_size": width})
    settings, model, optim = planned.settings, planned.settings.model, planned.settings.optim
    assert (model.num_hidden_layers, model.num_attention_heads, model.num_key_value_heads) == shape
    assert (body_flops(model, seq_len).nominal, settings.batch_rows, settings.steps) == (flops, rows, steps)
    assert (digits(optim.lr, 5), digits(optim.adam_lr, 5)) == (lr, adam_lr)
    assert (optim.beta1, digits(optim.beta2, 6), digits(optim.eps, 4), optim.clip) == (0.9062, beta2, eps, None)
    assert (planned.facts["heuristic"]["warning"] is None) == (seq_len == 4096)


def test_later_values_follow_from_an_override():
    base = job("moe", **SMALLEST).settings

    def changed(**changes):
        return job("moe", **SMALLEST, **changes).settings

    doubled = changed(batch_rows=64)
    assert (doubled.steps, doubled.optim.beta2) == (5496, 0.999**2)
    assert doubled.optim.lr == pytest.approx(base.optim.lr * 2**0.5)
    assert changed(model={"num_hidden_layers": 12}).steps == 5496
    assert changed(optim={"adam_lr": 0.003}).optim.lr == pytest.approx(0.013)
    assert changed(optim={"lr": 0.013}).optim.adam_lr == pytest.approx(0.003)
    assert changed(optim={"lr": 0.5, "adam_lr": 0.25, "eps": 1e-9}).optim.lr == 0.5
    assert changed(heuristic={"lr_scale": 1000}).optim.adam_lr == 0.05
    assert changed(heuristic={"target_steps": 1000}).batch_rows == 512
    assert changed(tokens=100 * 32 * 4096).steps == 100
    assert (changed(steps=7).steps, changed(steps=7).optim) == (7, base.optim)
    assert changed(batch_schedule=[(993, 64)]).steps == 993 + 5000


@pytest.mark.parametrize(
    ("name", "rows", "steps"),
    [("moe-d512", 32, 10_980), ("moe-d768", 64, 16_875), ("moe-d1024", 128, 16_080), ("moe-d1280", 256, 14_325)],
)
def test_baselines_keep_the_settings_that_they_ran_with(name, rows, steps):
    s = job(name).settings
    assert (s.batch_rows, s.steps, s.seq_len, s.schedule.floor) == (rows, steps, 4096, 0)
    assert (s.model.pko, s.model.long_rope, s.model.z_loss_weight) == (True, True, 0)
    assert 3 * body_flops(s.model, 4096).nominal * rows * steps * 4096 == pytest.approx(s.budget, rel=0.005)
    stated = flatten(load_settings(name))
    assert all(
        stated[key] == value for key, value in derive_shape(load_settings(name)).items() if key != "model.head_dim"
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"budget": 2.81e18, "model.hidden_size": 768, "optim.lr": 0.02},
        {"budget": 1e17, "optim.name": "adamw", "batch_schedule": [(10, 64)]},
        {"optim.name": "adamh"},
        {"optim.name": "adamh", "optim.clip": None},
    ],
)
def test_a_resolved_config_resolves_to_itself(tmp_path, changes):
    first = job("moe", **changes).settings
    (tmp_path / "config.toml").write_text(to_toml(first))
    assert job(tmp_path / "config.toml").settings == first


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("moe", 746_605_568, 152_062_976),
        ("moe-snowball", 67_078_876_160, 2_670_095_360),
        ("moe-scale-test", 89_672_816_640, 5_417_637_888),
    ],
)
def test_parameter_counts(name, total, active):
    model = job(name).model
    assert (model.parameter_count(), model.active_parameter_count()) == (total, active)


def test_fault_33_flops_and_utilisation_of_snowball():
    nominal, attended = job("moe-snowball").model.flops(8192)
    assert (nominal, attended) == (6_803_619_840, 5_255_878_752.5)
    percent = 100 * 3 * 603_327 / (64 * peak_flops("NVIDIA H100 80GB HBM3"))
    assert (round(nominal * percent, 2), round(attended * percent, 2)) == (19.45, 15.02)
    assert [peak_flops(name) for name in ("NVIDIA H100 PCIe", "NVIDIA L4", "cpu (x86_64)")] == [None] * 3


def test_newton_schulz_and_the_sphere_step():
    result = newton_schulz(torch.tensor([[[1, 2, 3], [4, 5, 6]]], dtype=torch.float64), MUONH_ROUNDS, 1e-8)
    assert result.round(decimals=6).tolist() == [[[-0.591518, 0.110997, 0.813512], [0.707256, 0.560562, 0.413868]]]
    weight = torch.tensor([[3, 4]], dtype=torch.float64)
    sphere_step(weight, torch.tensor([[1, -1]], dtype=torch.float64), 0.1)
    assert weight.round(decimals=6).tolist() == [[2.597198, 4.272536]]


def test_the_default_schedule():
    optimizer = job("moe", steps=10_980).optimizer
    assert [round(optimizer.factor(t), 6) for t in (0, 1, 109, 5000, 10_979)] == [0, 0.009174, 1, 0.572583, 0.050087]


def test_rules_and_rates_by_role():
    def groups(**optim):
        optimizer = job("moe", optim={"lr": 1, "adam_lr": 0.5, **optim}).optimizer
        roles = (Role.MATRIX, Role.EXPERT, Role.HEAD, Role.EMBEDDING, Role.GATE, Role.VECTOR)
        return [(type(optimizer.rule(role)), optimizer.peak_rate(role)) for role in roles], optimizer.settings.clip

    assert groups() == ([(MuonH, 1), (MuonH, 1), (AdamH, 1), *[(AdamW, 0.5)] * 3], None)
    assert groups(name="adamh", expert_lr=2) == ([(AdamH, 1), (AdamH, 2), (AdamH, 1), *[(AdamW, 0.5)] * 3], 1)


def test_the_first_step_has_rate_zero_but_moves_moments_and_bias():
    trainer = Trainer(make_job(CASES[0], schedule={"warmup_steps": 2}))
    before = {name: tensor.clone() for name, tensor in trainer.layout.tensors().items()}
    trainer.step(0)
    for name, tensor in trainer.layout.tensors().items():
        assert torch.equal(tensor, before[name]) != name.endswith("router.bias"), name
    assert all(state.any() for state in trainer.optimizer.state().values())


def test_the_moving_average():
    trainer = Trainer(make_job(CASES[0], ema=0.9))
    live, average = trainer.optimizer.masters["model.norm.weight"], trainer.ema.weights["model.norm.weight"]
    assert torch.equal(average, live)
    average.fill_(1)
    for weight, want in ((2, 1.1), (3, 1.29)):
        live.fill_(weight)
        trainer.ema.update()
        assert average.tolist() == pytest.approx([want] * len(live))


def test_tagged_figures():
    found = {"p/a": (300, 100, 400), "p/b": (80, 40, 100), "p/empty": (0, 0, 0), "q": (40, 10, 20)}
    sums = {
        name: dict(zip(("loss", "weight", "bytes"), torch.tensor(v).double(), strict=True)) for name, v in found.items()
    }
    metrics = as_metrics("eval", summarize_sets(TokenObjective(), sums, {"p/a": ("extra", "more")}))
    figures = [round(metrics[f"eval/p/{key}"], 6) for key in ("micro_loss", "macro_loss", "bpb", "macro_bpb")]
    assert figures == [2.714286, 2.5, 1.096448, 1.118089]
    assert (metrics["eval/loss"], metrics["eval/macro_loss"], metrics["eval/extra/loss"]) == (2.8, 3, 3)
    assert metrics["eval/bpb"] == pytest.approx(420 / 520 / math.log(2))
