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
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


def at_targets(weights: Tensor, *per_slot: Tensor) -> tuple[Tensor, ...]:
    """Flatten [B, T, ...] to [N, ...], leaving out slots of weight 0 where finding them costs no wait on a device."""
    flat = tuple(values.flatten(0, 1) for values in (weights, *per_slot))
    if weights.device.type != "cpu" or slow() or bool(weights.all()):
        return flat
    kept = flat[0].nonzero()[:, 0]
    return tuple(values.index_select(0, kept) for values in flat)


def cross_entropy(
    hidden: Tensor, head: Head, targets: Tensor, weights: Tensor, z_weight: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Weighted sums over hidden [B, T, D] of the cross-entropy and of z_weight * logsumexp^2.

    The gradient of both flows through the first, so the caller must give them one divisor.
    """
    weights, hidden, targets = at_targets(weights, hidden, targets)
    if slow():
        logits = head.logits(hidden)
        z_loss = z_weight * (weights * logits.logsumexp(-1).square()).sum()
        total = (weights * F.cross_entropy(logits, targets, reduction="none")).sum() + z_loss
    else:
        training, gradients = torch.is_grad_enabled(), collector_of(head.weight)
        total, z_loss = _ChunkedLoss.apply(hidden, *head, targets, weights, z_weight, training, gradients)
    return total - z_loss.detach(), z_loss.detach()


@torch.no_grad()
def log_probabilities(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """hidden [N, D], targets [N] -> [N]"""
    parts = [
        head.logits(hidden[rows]).log_softmax(-1).gather(1, targets[rows, None])[:, 0] for rows in chunks(hidden, head)
    ]
    return torch.cat(parts) if parts else hidden.new_zeros(0)


def chunks(hidden: Tensor, head: Head) -> Iterator[slice]:
    """Few enough tokens that their logits stay in a CPU's cache, yet enough to repay reading the head."""
    logits = 2**21 if hidden.device.type == "cpu" else 2**28
    size = max(256, logits // len(head.weight))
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
        weight: Tensor,
        bias: Tensor | None,
        cap: float | None,
        targets: Tensor,
        weights: Tensor,
        z_weight: float,
        training: bool,
        gradients: Gradients | None,
    ) -> tuple[Tensor, Tensor]:
        dtype = product_dtype(weight)
        head = Head(weight.to(dtype), None if bias is None else bias.to(dtype), cap)
        grad_hidden, grad_weight, grad_bias = (
            torch.zeros_like(x) if training and needed and x is not None else None
            for x, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        total, z_loss = at_least_fp32(hidden.new_zeros(2)).unbind()
        for rows in chunks(hidden, head):
            x, target, omega = hidden[rows].to(dtype), targets[rows, None], weights[rows, None]
            logits = _logits(head, x)
            slope = None if cap is None else 1 - (logits / cap).square()
            peak, right = logits.amax(-1, keepdim=True), logits.gather(1, target)
            chances = torch.softmax(logits, -1, out=logits)
            z = peak - chances.amax(-1, keepdim=True).log()  # from the likeliest token, whose chance cannot underflow
            z_loss = z_loss + z_weight * (omega * z.square()).sum()
            total = total + (omega * (z - right)).sum()
            if not training:
                continue
            grad = chances.mul_(omega * (1 + 2 * z_weight * z)).scatter_add_(1, target, -omega.to(logits.dtype))
            grad = (grad if slope is None else grad.mul_(slope)).to(dtype)
            if grad_hidden is not None:
                grad_hidden[rows] = grad @ head.weight
            if grad_weight is not None and grad_weight.dtype == dtype:
                grad_weight.addmm_(grad.T, x)
            elif grad_weight is not None:
                grad_weight += grad.T @ x
            if grad_bias is not None:
                grad_bias += grad.sum(0)
            del logits, chances, grad  # so that the next chunk's take their place
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        ctx.weight, ctx.gradients = weight if gradients else None, gradients
        ctx.mark_non_differentiable(z_loss)
        return total + z_loss, z_loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        if ctx.gradients is not None:
            ctx.gradients.add(ctx.weight, weight.mul_(scale))
            weight = None
        # Not in place: a pipeline that splits the backward pass calls this twice.
        return *(None if grad is None else grad * scale for grad in (hidden, weight, bias)), *[None] * 6
