from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from treadle.ops import logprobs as operator
from treadle.ops.kernels import Kernels
from treadle.ops.logprobs import token_logprobs
from treadle.ops.loss import Head, chunks
from treadle.ops.twins import slow_twins

from support.accelerator import as_accelerator

VOCAB = 8200  # large enough that 2 x 150 tokens make two chunks, the last ragged


def case(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias, upstream = (
        torch.randn(shape, generator=generator, dtype=dtype) for shape in ((2, 150, 4), (VOCAB, 4), (VOCAB,), (2, 150))
    )
    targets = torch.randint(VOCAB, (2, 150), generator=generator)
    return hidden.requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), targets, upstream


@pytest.mark.parametrize(
    ("has_bias", "cap", "temperature", "masked"), [(False, None, 1.0, False), (True, 3.0, 0.7, True)]
)
def test_values_and_gradients_are_those_of_plain_cross_entropy(has_bias, cap, temperature, masked):
    hidden, weight, bias, targets, upstream = case()
    head = Head(weight, bias if has_bias else None, cap)
    inputs = (hidden, weight, bias) if has_bias else (hidden, weight)
    assert len(list(chunks(hidden.flatten(0, 1), head))) == 2
    mask = None
    if masked:
        mask = (upstream > -1.5).float()
        targets = targets.masked_fill(mask == 0, -100)

    logits = F.linear(hidden, weight, head.bias)
    if cap:
        logits = cap * torch.tanh(logits / cap)
    expected = -F.cross_entropy(logits.transpose(1, 2) / temperature, targets, reduction="none")
    expected_gradients = torch.autograd.grad(expected, inputs, upstream)

    fast = token_logprobs(hidden, head, targets, mask, temperature)
    with slow_twins():
        plain = token_logprobs(hidden, head, targets, mask, temperature)
    for result in (fast, plain):
        assert_close(result, expected)
        assert_close(torch.autograd.grad(result, inputs, upstream), expected_gradients)


def test_an_accelerator_runs_at_the_targets_with_the_compiled_gradient_of_the_loss():
    hidden, weight, bias, targets, upstream = case()
    head, inputs = Head(weight, bias, 3.0), (hidden, weight, bias)
    mask = upstream > 0.5
    targets = targets.masked_fill(~mask, -100)
    with slow_twins():
        want = token_logprobs(hidden, head, targets, mask)
    spy = mock.patch.object(operator, "log_probabilities", wraps=operator.log_probabilities)
    with as_accelerator(backend="eager") as compiler, Kernels(compile=True).active(), spy as forward:
        got = token_logprobs(hidden, head, targets, mask)
        gradients = torch.autograd.grad(got, inputs, upstream)
    assert len(forward.call_args.args[0]) == 128 > mask.sum()
    assert compiler.frame_count == 1
    assert_close(got, want)
    assert_close(gradients, torch.autograd.grad(want, inputs, upstream))


def test_no_logits_are_kept_for_the_backward_pass():
    hidden, weight, _, targets, _ = case()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
        token_logprobs(hidden, Head(weight), targets)
    assert max(sizes) == weight.numel()


def test_a_batch_without_targets_gives_zero_gradients():
    hidden, weight, _, targets, _ = case()
    logprobs = token_logprobs(hidden, Head(weight), targets, torch.zeros_like(targets))
    gradients = torch.autograd.grad(logprobs.sum(), (hidden, weight))
    assert not logprobs.any() and not any(gradient.any() for gradient in gradients)


def test_under_autocast_it_follows_its_twin_and_a_frozen_head_gets_no_gradient():
    hidden, weight, _, targets, upstream = case(torch.float32)
    head = Head(weight.detach())
    with torch.autocast("cpu", torch.bfloat16):
        fast = token_logprobs(hidden, head, targets)
        with slow_twins():
            plain = token_logprobs(hidden, head, targets)
    assert fast.dtype == torch.float32
    assert_close(fast, plain)
    fast_gradient, plain_gradient = (torch.autograd.grad(result, hidden, upstream)[0] for result in (fast, plain))
    assert_close(fast_gradient, plain_gradient, rtol=0.02, atol=0.02)
