"""Cross-entropy through the output head, a chunk of tokens at a time. N tokens, D width, V vocabulary."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.cpu.gradients import Gradients
from treadle.ops.cpu.heap import fresh
from treadle.ops.layers import at_least_fp32, by_hand, collector_of, product_dtype
from treadle.ops.twins import slow


class Head(NamedTuple):
    """logits = cap * tanh((weight @ hidden + bias) / cap)"""

    weight: Tensor
    """[V, D]"""
    bias: Tensor | None = None
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = at_least_fp32(F.linear(hidden, self.weight, self.bias))
        if self.cap is None:
            return logits
        return self.cap * torch.tanh(logits / self.cap)


def at_targets(weights: Tensor, *per_slot: Tensor) -> tuple[Tensor, ...]:
    """The loss weights and the other tensors, flattened from [B, T, ...] to [N, ...].

    A CPU leaves out the slots of weight 0. An accelerator keeps them, as the host would have to wait for their number.
    """
    flat = tuple(values.flatten(0, 1) for values in (weights, *per_slot))
    if weights.device.type != "cpu" or slow() or bool(weights.all()):
        return flat
    kept = flat[0].nonzero()[:, 0]
    return tuple(values.index_select(0, kept) for values in flat)


def cross_entropy(
    hidden: Tensor, head: Head, targets: Tensor, weights: Tensor, z_weight: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Weighted sums over hidden [B, T, D] of the cross-entropy and of z_weight * logsumexp^2.

    The gradient of both flows through the first, so the caller must give them one divisor. The `slow()` branch is the
    definition; training runs `_ChunkedLoss`, whose gradient is derived by hand. A change to the loss needs both.
    """
    weights, hidden, targets = at_targets(weights, hidden, targets)
    if slow():
        logits = head.logits(hidden)
        z_loss = z_weight * (weights * logits.logsumexp(-1).square()).sum()
        total = (weights * F.cross_entropy(logits, targets, reduction="none")).sum() + z_loss
    else:
        training = torch.is_grad_enabled()  # asked here, as it is always off inside a Function
        gradients = collector_of(head.weight)
        total, z_loss = _ChunkedLoss.apply(hidden, *head, targets, weights, z_weight, training, gradients)
    return total - z_loss.detach(), z_loss.detach()


@torch.no_grad()
def log_probabilities(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """hidden [N, D], targets [N] -> [N]"""
    if len(hidden) == 0:
        return hidden.new_zeros(0)
    parts = []
    for rows in chunks(hidden, head):
        logprobs = head.logits(hidden[rows]).log_softmax(-1)
        parts.append(logprobs.gather(1, targets[rows, None])[:, 0])
        del logprobs  # so that the next chunk can reuse the memory
    return torch.cat(parts)


def chunks(hidden: Tensor, head: Head) -> Iterator[slice]:
    """Few enough tokens that their logits stay in a CPU's cache, yet enough to repay reading the head."""
    max_logits = 2**21 if hidden.device.type == "cpu" else 2**28
    size = max(256, max_logits // len(head.weight))
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _logits(head: Head, x: Tensor) -> Tensor:
    if not by_hand(x) or head.bias is not None or head.cap is not None:
        return head.logits(x)
    return torch.mm(x, head.weight.T, out=fresh(len(x), len(head.weight), like=x))


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradient in the forward pass, while a chunk's logits exist, so they are never stored or made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head_weight: Tensor,
        bias: Tensor | None,
        cap: float | None,
        targets: Tensor,
        loss_weights: Tensor,
        z_weight: float,
        training: bool,
        gradients: Gradients | None,
    ) -> tuple[Tensor, Tensor]:
        dtype = product_dtype(head_weight)
        head = Head(head_weight.to(dtype), None if bias is None else bias.to(dtype), cap)
        grad_hidden = grad_weight = grad_bias = None
        if training and ctx.needs_input_grad[0]:
            grad_hidden = torch.zeros_like(hidden)
        if training and ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(head_weight)
        if training and bias is not None and ctx.needs_input_grad[2]:
            grad_bias = torch.zeros_like(bias)

        loss, z_loss = at_least_fp32(hidden.new_zeros(2)).unbind()
        for rows in chunks(hidden, head):
            x = hidden[rows].to(dtype)  # [n, D]
            target = targets[rows, None]  # [n, 1]
            loss_weight = loss_weights[rows, None]  # [n, 1]
            logits = _logits(head, x)  # [n, V]

            # The softmax overwrites the logits, so whatever else needs them comes first.
            cap_slope = None if cap is None else 1 - (logits / cap).square()
            max_logit = logits.amax(-1, keepdim=True)
            target_logit = logits.gather(1, target)
            probs = torch.softmax(logits, -1, out=logits)
            # From the likeliest token, whose probability cannot underflow.
            logsumexp = max_logit - probs.amax(-1, keepdim=True).log()
            z_loss = z_loss + z_weight * (loss_weight * logsumexp.square()).sum()
            loss = loss + (loss_weight * (logsumexp - target_logit)).sum()
            if not training:
                continue

            # loss_weight * (probs * (1 + 2 * z_weight * logsumexp) - one_hot(target))
            grad_logits = probs.mul_(loss_weight * (1 + 2 * z_weight * logsumexp))
            grad_logits.scatter_add_(1, target, -loss_weight.to(logits.dtype))
            if cap_slope is not None:
                grad_logits.mul_(cap_slope)
            grad_logits = grad_logits.to(dtype)

            if grad_hidden is not None:
                grad_hidden[rows] = grad_logits @ head.weight
            if grad_weight is not None:
                if grad_weight.dtype == dtype:
                    grad_weight.addmm_(grad_logits.T, x)
                else:  # the product is in bf16 and the sum in fp32, which addmm_ cannot mix
                    grad_weight += grad_logits.T @ x
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            del logits, probs, grad_logits  # so that the next chunk can reuse the memory

        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        ctx.gradients = gradients
        ctx.head_weight = None if gradients is None else head_weight
        ctx.mark_non_differentiable(z_loss)
        return loss + z_loss, z_loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, grad_bias = ctx.saved_tensors
        if ctx.gradients is not None:
            ctx.gradients.add(ctx.head_weight, grad_weight.mul_(scale))
            grad_weight = None
        # Not in place: a pipeline that splits the backward pass calls this twice.
        scaled = [None if grad is None else grad * scale for grad in (grad_hidden, grad_weight, grad_bias)]
        return *scaled, None, None, None, None, None, None
