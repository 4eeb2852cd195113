"""Each fast operator against its slow twin, values and gradients, in float64."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import functional_call
from torch.testing import assert_close

from treadle.batch import PADDING
from treadle.data.packing import Extents, Packed
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Decoder
from treadle.models.placing import place
from treadle.ops import layers
from treadle.ops.attention import Mask, attend, flex
from treadle.ops.cpu.heap import fresh
from treadle.ops.experts import run_experts
from treadle.ops.loss import Head, cross_entropy, log_probabilities
from treadle.ops.prefix import find_sharing
from treadle.ops.twins import slow_twins

from support.ops import draw, packed


def result_and_gradients(function, inputs, mode):
    inputs = [x.clone().requires_grad_() for x in inputs]
    with mode:
        for _ in range(2):  # twice, as gradients must add up
            result = function(*inputs)
            (result * draw(result.shape)[0].to(result)).sum().backward()
    return result, [x.grad for x in inputs]


def assert_twins(function, inputs, **tolerance):
    want = result_and_gradients(function, inputs, slow_twins())
    assert_close(result_and_gradients(function, inputs, nullcontext()), want, **tolerance)


@given(
    rows=st.lists(st.lists(st.integers(1, 140), min_size=1, max_size=4), min_size=1, max_size=3),
    causal=st.booleans(),
    window=st.sampled_from([None, 1, 5, 70]),
    groups=st.sampled_from([1, 2, 4]),
)
def test_attention(rows, causal, window, groups):
    documents = packed(rows)
    real = (documents != PADDING)[..., None, None]
    inputs = draw(*[(*documents.shape, heads, 4) for heads in (4, groups, groups)])
    assert_twins(lambda *qkv: attend(*qkv, Mask(documents, causal=causal, window=window), scale=0.7) * real, inputs)


@pytest.mark.parametrize("causal", [True, False])
def test_rows_of_only_padding_stay_finite(causal):
    documents = torch.full((2, 9), PADDING)
    assert attend(*draw(*[(2, 9, 2, 4)] * 3), Mask(documents, causal=causal)).isfinite().all()


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("new", [1, 4])
def test_attention_over_a_cache_is_the_end_of_the_whole(window, new):
    q, k, v = draw((1, 9, 4, 4), (1, 9, 2, 4), (1, 9, 2, 4))
    with slow_twins():
        want = attend(q, k, v, Mask(packed([[9]]), window=window))[:, -new:]
    assert_close(attend(q[:, -new:], k, v, Mask(packed([[new]]), window=window)), want)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 20), (False, 20)])
def test_fault_09_flex_masks_equal_the_dense_twin(causal, window):
    mask = Mask(packed([[100, 3, 150], [200]]), causal=causal, window=window)
    q, k, v = draw((2, 253, 4, 16), (2, 253, 2, 16), (2, 253, 2, 16), dtype=torch.float32)
    with slow_twins():
        want = attend(q, k, v, mask, scale=0.3)
    assert_close(flex(q, k, v, mask.block_mask(), 0.3), want, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize("tokens", [1, 601])  # 601 leaves a ragged last chunk
def test_cross_entropy(cap, tokens):
    targets = torch.arange(tokens)[None] * 13 % 8200
    weights = torch.arange(tokens)[None] % 3 / 2
    if tokens == 1:
        weights += 0.5  # or there would be no target

    def loss(hidden, weight, bias):
        plain, z_loss = cross_entropy(hidden, Head(weight, bias, cap), targets, weights, z_weight=0.01)
        return torch.stack([0.3 * (plain + z_loss), z_loss])

    assert_twins(loss, draw((1, tokens, 4), (8200, 4), (8200,)))
    assert_twins(lambda *inputs: loss(*inputs, None), draw((1, tokens, 4), (8200, 4)))


def test_a_hopeless_target_has_its_true_loss():
    hidden, head, target = torch.tensor([[[1.0]]]), Head(torch.tensor([[300.0], [-200.0]])), torch.tensor([[1]])
    assert cross_entropy(hidden, head, target, torch.ones(1, 1))[0] == 500
    assert log_probabilities(hidden[0], head, target[0]) == -500


def test_cross_entropy_without_targets_is_zero_with_zero_gradients():
    hidden, weight = (x.requires_grad_() for x in draw((1, 5, 4), (7, 4)))
    loss, _ = cross_entropy(hidden, Head(weight), torch.zeros(1, 5, dtype=torch.long), torch.zeros(1, 5))
    loss.backward()
    assert loss == 0 and not hidden.grad.any() and not weight.grad.any()


@pytest.mark.parametrize("tokens", [3, 100])  # the larger results are not in PyTorch's own memory
def test_linear(tokens):
    assert_twins(layers.linear, draw((2, tokens, 200), (180, 200), (180,)))


@pytest.mark.parametrize("choices", [[[0, 2], [2, 3], [-1, -1], [3, 0]], [[-1, -1]] * 4])
def test_experts_that_nobody_chose_get_zero_gradients(choices):
    inputs = draw((4, 64), (4, 2), (4, 256, 64), (4, 256, 64), (4, 64, 256), dtype=torch.float32)
    inputs = [0.1 * x for x in inputs]
    assert_twins(lambda x, *others: run_experts(x, torch.tensor(choices), *others), inputs)


def test_fresh_tensors_are_aligned_as_pytorchs_are():
    """A product's last bits may depend on it."""
    tensors = {width: fresh(300, width, like=torch.zeros(1)) for width in range(300, 308)}
    for width, tensor in tensors.items():
        assert tensor.data_ptr() % 64 == 0
        assert tensor.shape == (300, width)
        assert tensor.is_contiguous()


def test_rms_norm():
    assert_twins(lambda x, gain: layers.rms_norm(x.transpose(0, 1), gain, 0.1), draw((2, 3, 8), (8,)))
    assert_twins(lambda x: layers.rms_norm(x, None, 0.1), draw((2, 3, 8)))


@pytest.mark.parametrize("pairs", [2, 4])
def test_rotate(pairs):
    rotation = layers.Rotation(torch.tensor([[0, 1, 7]]), layers.rotary_frequencies(pairs, 100.0, torch.device("cpu")))
    assert_twins(lambda x: layers.rotate(x, rotation), draw((1, 3, 2, 8)))


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), min_size=2, max_size=9), st.sampled_from([None, 3]))
def test_documents_that_begin_alike_are_computed_once(endings, window):
    texts = [[7, 8, 9, *ending] for ending in endings]
    lengths = np.array([len(text) for text in texts])
    rows = Packed(Extents(np.concatenate(texts), lengths.cumsum() - lengths, lengths), seq_len=20)
    batch = rows.take(np.arange(len(rows)))
    beginnings = {tuple(text[: n + 1]) for text in texts for n in range(len(text))}
    assert len(find_sharing(batch).distinct) == len(beginnings)
    shape = {"vocab_size": 10, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = Decoder(DecoderSettings(**shape, positions="rotary", sliding_window=window))
    place(model, {}, torch.device("cpu"))
    names, values = zip(*((name, p.detach().double()) for name, p in model.named_parameters()), strict=True)

    def hidden(*parameters):
        return functional_call(model, dict(zip(names, parameters, strict=True)), batch).hidden * batch.real[..., None]

    assert_twins(hidden, values)
