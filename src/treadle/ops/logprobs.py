"""Each target's log-probability, with gradients, a chunk of tokens at a time. N tokens, D width, V vocabulary."""

from typing import Any

import torch
from torch import Tensor

from treadle.ops.layers import product_dtype
from treadle.ops.loss import Head, HeadGradients, chunks, log_probabilities, logit_gradients, target_slots
from treadle.ops.twins import slow


def token_logprobs(
    hidden: Tensor, head: Head, targets: Tensor, mask: Tensor | None = None, temperature: float = 1.0
) -> Tensor:
    """hidden [B, T, D], targets [B, T] -> log softmax(logits / temperature) at each target, [B, T] in fp32.

    Any loss can be built on the result, and the logits of the whole batch never exist. Where `mask` [B, T] is 0 or
    False, the result is 0 and the target is ignored. A batch's loss weights can serve as the mask.
    """
    if temperature != 1:
        hidden, head = _with_temperature(hidden, head, temperature)
    hidden = hidden.flatten(0, -2)
    if mask is None:
        return _logprobs(hidden, head, targets.flatten()).view(targets.shape)

    is_masked = mask == 0
    targets = targets.masked_fill(is_masked, 0).flatten()
    slots = target_slots(mask)  # an accelerator keeps some masked ones
    if slots is None:
        logprobs = _logprobs(hidden, head, targets)
    else:
        kept = _logprobs(hidden.index_select(0, slots), head, targets[slots])
        logprobs = kept.new_zeros(targets.shape).index_copy(0, slots, kept)
    return logprobs.view(mask.shape).masked_fill(is_masked, 0)


def _with_temperature(hidden: Tensor, head: Head, temperature: float) -> tuple[Tensor, Head]:
    """Dividing the hidden states, the bias and the cap divides the logits, and copies no large matrix."""
    bias = None if head.bias is None else head.bias / temperature
    cap = None if head.cap is None else head.cap / temperature
    return hidden / temperature, Head(head.weight, bias, cap)


def _logprobs(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """hidden [N, D], targets [N] -> [N]. The first branch is the definition."""
    if slow() or len(hidden) == 0:
        return head.logits(hidden).log_softmax(-1).gather(1, targets[:, None])[:, 0]
    return _ChunkedLogprobs.apply(hidden, head.weight, head.bias, head.cap, targets)


class _ChunkedLogprobs(torch.autograd.Function):
    """Stores no logits. The backward pass computes each chunk's again, once it knows how much each token counts."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None, targets: Tensor
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.cap = cap
        ctx.dtype = product_dtype(weight)  # autocast is off during the backward pass
        return log_probabilities(hidden.to(ctx.dtype), Head(weight, bias, cap), targets)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.cap).cast(ctx.dtype)
        gradients = HeadGradients(hidden, head, ctx.needs_input_grad[:3])
        for rows in chunks(hidden, head):
            x = hidden[rows].to(ctx.dtype)  # [n, D]
            weights = -grad[rows]  # a log-probability is minus the cross-entropy
            gradients.add(rows, x, logit_gradients(x, head, targets[rows], weights))
        return gradients.hidden, gradients.weight, gradients.bias, None, None
