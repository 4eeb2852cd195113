"""Each compiled operator, and what stands in for it without a compiler, against its slow twin in float64."""

import random

import pytest
import torch
from torch.testing import assert_close

from treadle.batch import PADDING
from treadle.ops import layers
from treadle.ops.attention import Mask, attend
from treadle.ops.cpu import casts, experts, product
from treadle.ops.experts import run_experts
from treadle.ops.loss import Head, cross_entropy, log_probabilities
from treadle.ops.rejection import gated_rejection
from treadle.ops.twins import slow_twins

from support.ops import draw, packed
from support.processors import pretend

FP32, BF16 = torch.float32, torch.bfloat16
MACHINES = {
    "fp32": ("amd", "native", FP32),
    "fp32-wide": ("amd", "wide", FP32),
    "fp32-no-compiler": ("amd", "none", FP32),
    "fp32-avx2": ("amd", "avx2", FP32),
    "bf16": ("amd-bf16", "no-amx", BF16),
    "bf16-amx": ("intel-amx", "native", BF16),
    "bf16-no-instructions": ("intel", "avx2", BF16),
    "bf16-no-compiler": ("amd-bf16", "none", BF16),
}


@pytest.fixture(params=MACHINES)
def dtype(request, monkeypatch):
    name, kernels, dtype = MACHINES[request.param]
    pretend(monkeypatch, name, kernels)
    for threshold in ("SMALL_WORK", "ONEDNN_MIN_WORK"):
        monkeypatch.setattr(product, threshold, 1)
    return dtype


def passes(function, inputs, dtype):
    inputs = [x.clone().requires_grad_() for x in inputs]
    with torch.autocast("cpu", enabled=dtype == BF16):
        result = function(*inputs)
    (result.double() * draw(result.shape)[0].bfloat16()).sum().backward()
    return [result.detach(), *(x.grad for x in inputs)]


def assert_like_twin(function, dtype, values=(), weights=()):
    """The shapes of `values` are drawn in the dtype, and those of `weights` in fp32."""
    drawn = [x.bfloat16() for x in draw(*values, *weights)]
    inputs = [x.to(dtype if index < len(values) else FP32) for index, x in enumerate(drawn)]
    with slow_twins():
        wanted = passes(function, [x.double() for x in inputs], torch.float64)
    limit = 2e-6 if dtype == FP32 else 2e-2
    for got, want in zip(passes(function, inputs, dtype), wanted, strict=True):
        assert (got - want).norm() <= limit * (want.norm() + 1)


def test_attention(dtype):
    choose = random.Random(0).choice
    for _ in range(8):
        documents = packed([[choose([1, 7, 48, 49, 130]) for _ in range(choose([1, 3]))] for _ in range(2)])
        mask = Mask(documents, causal=choose([True, False]), window=choose([None, 2, 70]))
        real = (documents != PADDING)[..., None, None]
        size, groups = choose([4, 32, 72]), choose([1, 2, 4])

        def attention(q, k, v, mask=mask, real=real):
            return attend(q, k, v, mask) * real

        assert_like_twin(attention, dtype, [(*documents.shape, heads, size) for heads in (4, groups, groups)])


def test_projections_of_one_input(dtype):
    def projections(x, first, second, bias):
        return torch.cat(layers.linears(x, [first, second], [None, bias]), -1)

    assert_like_twin(projections, dtype, weights=[(2, 35, 24), (40, 24), (9, 24), (9,)])


def test_norms(dtype):
    assert_like_twin(lambda x, gain: layers.rms_norm(x.transpose(0, 1), gain, 0.1), dtype, [(2, 70, 19)], [(19,)])
    assert_like_twin(lambda x: layers.rms_norm(x, None, 0.1), dtype, [(2, 3, 8)])


@pytest.mark.parametrize("pairs", [3, 10])
def test_rotating_a_part_of_a_joined_projection(dtype, pairs):
    rotation = layers.Rotation(torch.tensor([[0, 1, 7]]), layers.rotary_frequencies(pairs, 100.0, torch.device("cpu")))
    assert_like_twin(lambda x: layers.rotate(x[:, :, 1:], rotation), dtype, [(2, 3, 3, 20)])


def test_swiglu(dtype):
    assert_like_twin(lambda x: layers.swiglu(*(32 * x).chunk(2, -1)), dtype, [(2, 5, 38)])


def test_sigmoid_gate(dtype):
    assert_like_twin(lambda gate, x: layers.sigmoid_gate(x.mT, 8 * gate), dtype, [(2, 5, 19)], [(2, 19, 5)])


@pytest.mark.parametrize("repeats", [1, 3])
def test_gated_rejection(dtype, repeats):
    def rejection(x, direction, gates):
        return gated_rejection(x, direction[..., 1:], gates, 0.1)

    assert_like_twin(rejection, dtype, [(2, 5, repeats, 20), (2, 5, 1, 21), (2, 5, repeats, 1)])


def test_loss(dtype):
    targets = torch.arange(530)[None] * 13 % 8201  # more than a chunk
    weights = 0.5 + torch.arange(530)[None] % 3

    def loss(hidden, weight, bias):
        return sum(cross_entropy(hidden, Head(weight, bias), targets, weights, z_weight=0.01)) / 8

    assert_like_twin(loss, dtype, weights=[(1, 530, 4), (8201, 4), (8201,)])


@pytest.mark.parametrize("large_group", [1, product.LARGE_GROUP])
def test_experts(dtype, large_group, monkeypatch):
    monkeypatch.setattr(experts, "LARGE_GROUP", large_group)
    monkeypatch.setattr(product, "LARGE_GROUP", large_group)
    choices = torch.tensor([[0, 2], [2, 3], [-1, -1], [3, -1]] * 9)
    shapes = [(36, 16), (36, 2), (4, 24, 16), (4, 24, 16), (4, 16, 24)]
    assert_like_twin(lambda x, *others: run_experts(x, choices, *others), dtype, weights=shapes)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_what_is_not_finite_stays_so(dtype, bad):
    """Or a step that has gone wrong would pass for a good one."""
    x = torch.ones(1, 40, 1, 16, dtype=dtype)
    x[0, 3, 0, 5] = bad
    ones = torch.ones_like(x)
    results = [
        layers.rms_norm(x, None, 1e-5),
        layers.swiglu(x, ones),
        layers.sigmoid_gate(x.float(), ones),
        gated_rejection(x, ones, ones[..., :1], 1e-5),
        attend(ones, x, ones, Mask(packed([[40]]))),
        log_probabilities(x[0, :, 0], Head(ones[0, :, 0]), torch.zeros(40, dtype=torch.long)),
    ]
    assert not any(result.isfinite().all() for result in results)


def test_a_target_outside_the_vocabulary_is_an_error():
    with pytest.raises((IndexError, RuntimeError)):
        log_probabilities(torch.ones(1, 4), Head(torch.ones(7, 4)), torch.tensor([7]))


def test_a_second_derivative_is_refused_and_not_taken_for_zero():
    x = torch.ones(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="slow_twins"):
        torch.autograd.grad(layers.rms_norm(x, None, 0.1).sum(), x, create_graph=True)


def test_weights_are_cast_once_within_a_step_and_never_kept_beyond_it():
    weights = [torch.nn.Parameter(torch.ones(2, 3)) for _ in range(2)]
    with casts.casting_once():
        assert casts.joined_cast(weights, BF16) is casts.joined_cast(weights, BF16)
    weights[1].data += 1
    with casts.casting_once():
        assert_close(casts.joined_cast(weights, BF16), torch.cat(weights).bfloat16())
