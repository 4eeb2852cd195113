"""The parts of the mixture of experts against worked numbers, slow twins and properties."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.batch import PADDING, Batch
from treadle.data.stream import SubsampledRows
from treadle.data.windows import RandomRows
from treadle.models.cache import Cache
from treadle.models.moe.config import MoeModelSettings
from treadle.models.moe.model import Moe
from treadle.models.moe.router import Router
from treadle.models.parameters import Role, constant, specs
from treadle.models.placing import place
from treadle.ops.experts import run_experts
from treadle.ops.layers import rotate
from treadle.ops.twins import slow_twins
from treadle.step import Trainer

from support import assert_identical
from support.moe_case import CASES, batch, make_job

CPU = torch.device("cpu")
CASE = next(case for case in CASES if case.name == "tiny")
SMALL = MoeModelSettings(
    vocab_size=40,
    hidden_size=16,
    num_hidden_layers=2,
    num_key_value_heads=2,
    head_dim=8,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=8,
    shared_expert_intermediate_size=8,
    gated_norm_rank=4,
    sliding_window=3,
    initializer_range=0.4,
)


def assert_near(got, want, limit=1e-6):
    torch.testing.assert_close(got, torch.as_tensor(want, dtype=got.dtype), atol=limit, rtol=0)


def built(config, seed=0):
    model = Moe(config)
    place(model, {}, CPU, seed)
    return model


def transparent_router(bias, **changes):
    """One whose scores are its inputs."""
    router = Router(replace(SMALL, hidden_size=len(bias), num_experts=len(bias), **changes), constant(0))
    place(router, {"weight": lambda: torch.eye(len(bias)), "bias": lambda: torch.tensor(bias)}, CPU)
    return router


@pytest.mark.parametrize(
    ("group", "thresholds", "bias"),
    [
        (1, [1.3, 1.15, 0.35, -0.3], [-0.675, -0.525, 0.275, 0.925]),
        (2, [1.3, 1, 0, 0.2], [-0.675, -0.375, 0.625, 0.425]),
    ],
)
def test_a_worked_routing(group, thresholds, bias):
    router, real = transparent_router([-0.5, 0, 0, 0.5], qb_group_rows=group), torch.ones(2, 2, dtype=torch.bool)
    scores = [[[2, 1, 0, -1], [1.5, 0.2, 0.9, -0.6]], [[0.4, 1.2, -0.6, 0.1], [0.9, -0.2, 0.3, 0.5]]]
    routing = router(torch.tensor(scores), real)
    assert routing.choices.flatten().tolist() == [0, 1, 0, 2, 1, 3, 3, 0]
    assert_near(
        routing.weights.flatten(), [1.366123, 1.133877, 1.337196, 1.162804, 1.485355, 1.014645, 1.167045, 1.332955]
    )
    assert_near(routing.cutoffs.flatten(), [0, 0.2, -0.1, 0.3])
    sums = router.sums(routing, real)
    assert_near(sums["thresholds"] / 4, thresholds)
    figures = router.rebalance(sums)
    assert_near(router.bias, bias)
    assert (figures["counts"], figures["busiest"], figures["idle"]) == ([3, 2, 1, 2], 1.5, 0)
    assert figures["bias_range"] == pytest.approx(max(bias) - min(bias))


def test_ties_go_to_the_lower_expert_and_bf16_makes_none():
    router, real = transparent_router([0.0] * 64), torch.ones(1, 1, dtype=torch.bool)
    assert router(torch.ones(1, 1, 64), real).choices.tolist() == [[[0, 1]]]
    with torch.autocast("cpu", torch.bfloat16):
        assert router(1 + 1e-5 * torch.arange(64.0)[None, None], real).choices.tolist() == [[[63, 62]]]


def test_a_step_without_tokens_leaves_the_bias():
    router, real = transparent_router([1.0, 2, 3, 4]), torch.zeros(2, 3, dtype=torch.bool)
    assert router.rebalance(router.sums(router(torch.ones(2, 3, 4), real), real)) == {}
    assert router.bias.tolist() == [1, 2, 3, 4]


def result_and_gradients(inputs, choices, direction):
    x, weights, *stacks = inputs
    result = run_experts(x, choices, weights, *stacks)
    return result, *torch.autograd.grad(result, inputs, direction.to(result.dtype))


def expert_case(tokens, experts, chosen, absent, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = (tokens, 16), (tokens, chosen), (experts, 8, 16), (experts, 8, 16), (experts, 16, 8)
    inputs = [(0.5 * torch.randn(shape, generator=generator)).requires_grad_() for shape in shapes]
    choices = torch.randint(experts, (tokens, chosen), generator=generator)
    choices[torch.rand(tokens, chosen, generator=generator) < absent] = -1
    return inputs, choices, torch.randn(tokens, 16, generator=generator)


@given(st.integers(0, 20), st.integers(1, 9), st.integers(1, 3), st.sampled_from([0, 0.4, 1]), st.integers(0, 99))
def test_grouped_experts_match_the_loop(tokens, experts, chosen, absent, seed):
    case = expert_case(tokens, experts, chosen, absent, seed)
    by_kernels = result_and_gradients(*case)
    with (
        mock.patch("treadle.ops.cpu.compiled.library", return_value=None),
        mock.patch("torch.nn.functional.grouped_mm", wraps=torch.nn.functional.grouped_mm) as grouped_mm,
    ):
        without_compiler = result_and_gradients(*case)
    assert grouped_mm.called or (case[1] == -1).all()  # with no choice there is nothing to multiply
    with slow_twins():
        want = result_and_gradients(*case)
    torch.testing.assert_close([by_kernels, without_compiler], [want, want], atol=2e-5, rtol=1e-5)


def test_grouped_experts_under_autocast_and_in_the_form_of_an_accelerator(monkeypatch):
    monkeypatch.setattr("treadle.ops.cpu.compiled.library", lambda dtype: None)
    case = expert_case(30, 5, 2, 0.3, 0)
    want = result_and_gradients(*case)
    with torch.autocast("cpu", torch.bfloat16):
        rough = result_and_gradients(*case)
    assert rough[0].dtype == torch.bfloat16
    assert all((got - exact).norm() < 0.02 * exact.norm() for got, exact in zip(rough, want, strict=True))

    def poisoning(a, b, offs, product=torch.nn.functional.grouped_mm):
        result = product(a, b, offs=offs)
        if b.ndim == 3:
            result[offs[-1] :] = torch.nan
        return result

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", poisoning)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # the rows of no expert are then kept, and hold anything
    torch.testing.assert_close(result_and_gradients(*case), want)


def test_widths_that_grouped_products_refuse_still_train():
    model = built(replace(SMALL, hidden_size=18, moe_intermediate_size=5, shared_expert_intermediate_size=0))
    model(Batch.of_documents([range(30)])).hidden.sum().backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if name != "lm_head.weight")


def test_long_layers_and_half_rotation():
    for layers, long in ((6, [3, 5]), (11, [3, 7, 10])):
        assert [n for n in range(layers) if replace(SMALL, num_hidden_layers=layers).window(n) is None] == long
    rotation = Moe(SMALL).context(Batch.of_documents([[0]], start=2), None).rotation
    turned = rotate(torch.arange(1.0, 9).view(1, 1, 1, 8), rotation).flatten()
    assert_near(turned, [-3.144039, 1.919605, -0.339143, 4.039197, 5, 6, 7, 8])


def test_starting_values():
    tensors = built(replace(SMALL, hidden_size=64, vocab_size=4000, initializer_range=None)).state_dict()
    head = tensors["lm_head.weight"] / (0.5 / 8)
    assert 2.99 < head.abs().max() <= 3 and head.std() == pytest.approx(0.98658, abs=0.004)
    for name, tensor in tensors.items():
        if name.endswith(("attn_gate.weight", "router.bias")):
            assert not tensor.any()
        else:
            assert (tensor == 1).all() if tensor.ndim == 1 else 0.05 < tensor.std() < 0.075, name
    experts = tensors["model.layers.0.mlp.experts.up_proj.weight"]
    assert not torch.equal(experts[0], experts[1])


@pytest.mark.parametrize("changes", [{}, {"pko": True, "long_rope": True}])
@torch.no_grad()
def test_a_token_depends_only_on_its_own_document_so_far(changes):
    model = built(replace(SMALL, **changes)).eval()
    document = [7, 3, 9, 21, 4, 4, 30, 12]
    alone = model(Batch.of_documents([document])).hidden[0]
    packed = Batch.of_documents([range(20), [5, 6, 1, *document, 2, 8]])
    packed.documents[1, 3:11], packed.documents[1, 11:13] = 1, 2
    assert_near(model(packed).hidden[1, 3:11], alone, 1e-4)
    cache = Cache()
    for stop in (1, 2, 5, 6, 7, 8):
        start = cache.length
        new = Batch.of_documents([document[start:stop]], start=start)
        assert_near(model(new, cache).hidden[0], alone[start:stop], 1e-4)


def biases(trainer):
    return {name: tensor.clone() for name, tensor in trainer.layout.tensors().items() if name.endswith("router.bias")}


def test_fault_07_recomputation_and_evaluation_count_nothing_twice():
    plain, again = (Trainer(make_job(CASE, recompute=kind)) for kind in ("none", "all"))
    for step in range(2):
        want, got = plain.step(step), again.step(step)
        assert got.figures == want.figures
        assert sum(got.figures["router/0/counts"]) == 2 * got.sums.tokens
        again.layout.measure(SubsampledRows(RandomRows(61, 22), 3))
        assert_identical(biases(again), biases(plain))


def test_fault_08_padding_changes_no_count_bias_or_loss():
    rows, junk = batch(CASE, "padded"), batch(CASE, "step2")
    filler = replace(junk, documents=torch.full_like(junk.documents, PADDING), weights=torch.zeros_like(junk.weights))
    wider = Batch(
        **{k: torch.cat([v, getattr(filler, k)], 1) for k, v in vars(rows).items() if isinstance(v, torch.Tensor)}
    )
    results = []
    for given_rows in (rows, wider):
        trainer = Trainer(make_job(CASE, "padded"))
        trainer.job.stream.rows = lambda step, start, stop, given_rows=given_rows: given_rows[start:stop]
        trainer.layout.micro = replace(trainer.layout.micro, trim=False)
        results.append((trainer.step(0), biases(trainer)))
    (want, want_biases), (got, got_biases) = results
    assert sum(got.figures["router/0/counts"]) == 2 * got.sums.tokens == 2 * int(rows.real.sum())
    assert got.sums.terms == pytest.approx(want.sums.terms, abs=1e-5)
    for key, figure in want.figures.items():
        assert got.figures[key] == pytest.approx(figure, abs=1e-4), key
    torch.testing.assert_close(got_biases, want_biases, atol=1e-4, rtol=0)


def test_a_frozen_bias_stays_and_needs_no_groups():
    trainer = Trainer(make_job(CASE, model={"freeze_bias": True, "qb_group_rows": 3}, micro_rows=1))
    before, done = biases(trainer), trainer.step(0)
    assert_identical(biases(trainer), before)
    assert done.figures["router/busiest"] > 1


@pytest.mark.parametrize("name", ["muonh", "adamh"])
def test_spheres_keep_their_norms_for_100_steps(name):
    """Three real gradients in turn, as the forward passes would only cost time."""
    trainer, gradients = Trainer(make_job(CASE, steps=100, optim={"name": name})), []
    optimizer, roles = trainer.optimizer, specs(trainer.job.model)
    for step in range(3):
        trainer.backward(step)
        gradients.append(dict(optimizer.gradients()))
    on_spheres = [n for n, spec in roles.items() if spec.role in (Role.MATRIX, Role.EXPERT, Role.HEAD)]
    assert all(n.endswith("_proj.weight") or n == "lm_head.weight" for n in on_spheres) and len(on_spheres) == 89
    before = {n: optimizer.parameters[n].detach().clone() for n in on_spheres}
    for step in range(100):
        for n, parameter in optimizer.parameters.items():
            parameter.grad = gradients[step % 3][n].clone()
        optimizer.clip_gradients(1.0)
        optimizer.update(step)
    for n, start in before.items():
        end = optimizer.parameters[n].detach()
        assert (end.norm(dim=(-2, -1)) / start.norm(dim=(-2, -1)) - 1).abs().max() < 1e-5, n
        assert (end - start).norm() > 0.1 * start.norm(), n
