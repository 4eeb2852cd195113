"""The encoder against its formulas, and its optimizer against PyTorch's."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from treadle.models.parameters import Role, specs
from treadle.ops.attention import Mask, attend, flex
from treadle.ops.layers import Rotation
from treadle.optim.newton_schulz import MUON_ROUNDS, newton_schulz
from treadle.optim.rules import AdamW, Muon
from treadle.step import Trainer

from support import job, relative_error
from support.encoder import IDS, SHAPE, documents, packed, tiny

TINY = {"model": SHAPE | IDS, "seq_len": 32, "batch_rows": 2}


def N(x):
    return x / (x.square().mean(-1, keepdim=True) + 2**-23).sqrt()


def by_the_formulas(model, ids, window):
    """One document, in float64, sharing no code with the model."""
    w, c = {name: p.detach().double() for name, p in model.named_parameters()}, model.config
    L, e, position = c.num_hidden_layers, c.head_size, torch.arange(len(ids)).double()
    speeds = [1024 ** (-j / (e / 4 - 1)) if j < e / 4 else 0 for j in range(e // 2)]
    angle = position[:, None, None] * torch.tensor(speeds, dtype=torch.float64)

    def rope(x):
        x1, x2 = x.chunk(2, -1)
        return torch.cat([x1 * angle.cos() + x2 * angle.sin(), x2 * angle.cos() - x1 * angle.sin()], -1)

    x = x0 = N(w["embed_tokens.weight"][ids])
    out, v = {}, {}
    for i in range(L):
        W = {name: w[f"layers.{i}.{name}_proj.weight"].T for name in ("q", "k", "v", "o", "up", "down")}
        (a, b), (m, n) = w[f"layers.{i}.residual_mix"], w[f"layers.{i}.value_mix"]
        if i >= L / 2:
            x = x + w["skip"][i - L // 2] * out[L - 1 - i]
        x = a * x + b * x0
        q, k, u = ((N(x) @ W[name]).view(len(ids), -1, e) for name in "qkv")
        v[i] = m * u + n * (v[i - 3 * L // 4] if i >= 3 * L / 4 else u)
        scores = torch.einsum("ihe,jhe->hij", rope(N(q)), rope(N(k))) / e**0.5
        scores[:, (position[:, None] - position).abs() >= window] = -torch.inf
        x = x + torch.einsum("hij,jhe->ihe", scores.softmax(-1), v[i]).flatten(1) @ W["o"]
        x = out[i] = x + (N(x) @ W["up"]).relu().square() @ W["down"]
    return N(x), 15 * (N(x) @ w["embed_tokens.weight"].T / 15).tanh()


def test_parameter_counts():
    assert job("encoder").model.parameter_count() == 148_832_346
    assert tiny().parameter_count() == 40_978
    assert job("classifier-mnli").model.parameter_count() == 148_832_346 + 3 * 768


@pytest.mark.parametrize(
    ("recipe", "rates"),
    [
        ("encoder", {Role.MATRIX: 0.003, Role.EMBEDDING: 0.006, Role.VECTOR: 0.003}),
        ("classifier-mnli", {Role.MATRIX: 3e-4, Role.EMBEDDING: 1e-4, Role.VECTOR: 3e-4, Role.HEAD: 0.02}),
    ],
)
def test_groups_cover_each_parameter_once(recipe, rates):
    trainer = Trainer(job(recipe, **TINY))
    groups, s = trainer.optimizer.groups, trainer.optimizer.settings
    assert sorted(name for group in groups.values() for name in group.names) == sorted(specs(trainer.job.model))
    assert {role: group.lr for role, group in groups.items()} == rates
    assert {role: type(group.rule) for role, group in groups.items()} == dict.fromkeys(rates, AdamW) | {
        Role.MATRIX: Muon
    }
    assert len(groups[Role.MATRIX].names) == 24
    assert (s.beta1, s.beta2, s.eps, s.weight_decay, s.clip, s.ns_eps) == (0.8, 0.95, 1e-8, 0, None, 1e-7)
    assert {tensor.dtype for tensor in trainer.state().values()} == {torch.float32}


def test_initial_values():
    values = dict(tiny(randomised=False, labels="abc").named_parameters())
    assert [values[f"layers.3.{name}_mix"].tolist() for name in ("residual", "value")] == [[1, 0], [0.5, 0.5]]
    assert values["skip"].tolist() == [1, 1]
    for name, matrix in ((name, value) for name, value in values.items() if value.ndim == 2):
        bound = 0 if "o_proj" in name or "down_proj" in name else 3**0.5 / 2 / 32**0.5
        assert 0.9 * bound <= matrix.abs().max() <= bound, name


def test_a_fresh_model_returns_the_embedding():
    model, batch = tiny(randomised=False), packed(documents([9, 7]), 16)
    assert_close(model(batch).hidden, N(model.embed_tokens.weight[batch.tokens]), atol=1e-4, rtol=0)


def test_the_first_step_leaves_the_inner_matrices_alone():
    trainer = Trainer(job("encoder", **TINY))
    parameters = dict(trainer.job.model.named_parameters())
    before = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    inner = [name for name in parameters if name.split(".")[-2:-1] in (["q_proj"], ["k_proj"], ["v_proj"], ["up_proj"])]
    trainer.backward(0)
    assert len(inner) == 16 and not any(parameters[name].grad.any() for name in inner)
    trainer.step(0)
    assert all(torch.equal(parameters[name], before[name]) for name in inner)
    assert parameters["layers.0.o_proj.weight"].any()


@pytest.mark.parametrize("padding", [0, 1, 40])
def test_packing_and_padding_change_nothing(padding):
    model, ids = tiny(), documents([5, 23, 3, 9])
    together = model(packed(ids, 40 + padding)).hidden[0, :40]
    assert_close(together, torch.cat([model(packed([d], len(d))).hidden[0] for d in ids]), atol=1e-5, rtol=0)


def test_a_later_token_affects_an_earlier_one():
    model = tiny()
    one, other = (model(packed([[0, 10, 11, last, 1]], 5)).hidden[0, 1] for last in (12, 13))
    assert (one - other).abs().max() > 1e-2


def test_the_window_ends_before_its_size():
    block, x = tiny().layers[0], torch.randn(1, 12, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()
    mask = Mask(torch.zeros(1, 12, dtype=torch.long), causal=False, window=4)
    block(x, x, None, mask, Rotation(torch.arange(12)[None], torch.ones(8)))[0][0, 6].square().sum().backward()
    assert x.grad[0].any(-1).nonzero()[:, 0].tolist() == [3, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("window", [4, 100])
def test_eight_layers_match_the_formulas(window):
    model, ids = tiny(num_hidden_layers=8), documents([21, 8])
    hidden = model(replace(packed(ids, 32), window=window)).hidden[0, :29]
    want, logits = (torch.cat(parts) for parts in zip(*(by_the_formulas(model, d, window) for d in ids), strict=True))
    assert_close(hidden.double(), want, atol=1e-5, rtol=0)
    assert_close(model.head().logits(hidden).double(), logits, atol=1e-5, rtol=0)


def test_a_classifier_has_no_window_cap_or_vocabulary_head():
    model, ids = tiny(labels="abc", window=2), documents([12])
    assert_close(model(packed(ids, 12)).hidden[0].double(), by_the_formulas(model, ids[0], 99)[0], atol=1e-5, rtol=0)
    assert model.head().cap is None and model.parameter_count() == 40_978 + 3 * 32


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_sees_the_same_keys():
    batch, (q, k, v) = packed(documents([20, 9]), 32), torch.randn(3, 1, 32, 2, 16)
    mask = Mask(batch.documents, causal=False, window=5)
    with torch.compiler.set_stance("force_eager"):
        assert_close(flex(q, k, v, mask.block_mask(), 0.25)[batch.real], attend(q, k, v, mask)[batch.real])


def test_ramps():
    stream = job("encoder").stream
    p, q, w = zip(*(stream.ramps(12_500 * quarter) for quarter in range(5)), strict=True)
    assert p == (0.20, 0.18, 0.16, 0.14, 0.12)
    assert q == (0.09, 0.0675, 0.0525, 0.03, 0.015)
    assert w == (1024, 2816, 4608, 6400, 8192)
    for s in range(0, 50_001, 125):
        notches = (20 * 50_000 - 8 * s) // 50_000, (12 * 50_000 - 10 * s) // 50_000
        assert stream.ramps(s)[:2] == (notches[0] / 100, notches[1] * 75 / 10_000)


def test_rate_factor_and_momentum():
    optimizer = job("encoder").optimizer
    factors = [optimizer.factor(step) for step in (0, 1999, 10_000, 30_000, 49_999)]
    assert factors == pytest.approx([0.0005, 1, 1, 0.5, 2.5e-5])
    assert [Muon(optimizer.settings).momentum(step) for step in (0, 150, 300)] == pytest.approx([0.85, 0.9, 0.95])
    mnli = job("classifier-mnli").settings
    assert (mnli.steps, mnli.schedule.warmup_steps, mnli.schedule.decay_steps) == (2000, 100, 1200)
    assert (mnli.batch_rows * mnli.seq_len, mnli.optim.momentum_warmup, mnli.dropout) == (4096, 300, 0.5)


def test_newton_schulz():
    matrix = torch.tensor([[[3.0, 0, 0], [0, 4, 0]]])
    want = torch.tensor([[[0.7229, 0, 0], [0, 1.1192, 0]]])
    assert_close(newton_schulz(matrix, MUON_ROUNDS * 5, 1e-7), want, atol=1e-3, rtol=0)
    gaussian = torch.randn(8, 32, 64, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(newton_schulz(gaussian, MUON_ROUNDS * 5, 1e-7))
    assert values.min() >= 0.6 and values.max() <= 1.2


@pytest.mark.parametrize("shape", [(32, 64), (64, 32)])
def test_muon_is_pytorchs(shape):
    ours, theirs, buffer = torch.zeros(shape), torch.zeros(shape, requires_grad=True), torch.zeros(shape)
    rule, reference = Muon(job("encoder").optimizer.settings), torch.optim.Muon([theirs], 0.01, weight_decay=0)
    for step in range(2):
        theirs.grad = torch.randn(shape, generator=torch.Generator().manual_seed(step))
        rule.update([ours], [theirs.grad.clone()], [[buffer]], 0.01, 300 + step)
        reference.step()
        assert relative_error(ours, theirs.detach()) < 0.05
