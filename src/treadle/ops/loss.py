"""Cross-entropy through the output head, a chunk of tokens at a time. N tokens, D width, V vocabulary."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from treadle.batch import host_copy
from treadle.ops import device as devices
from treadle.ops import kernels
from treadle.ops.cpu.casts import joined_cast
from treadle.ops.cpu.fused import softmax_loss
from treadle.ops.layers import add_weight_gradient, at_least_fp32, by_hand, by_kernel, linear, matmul, product_dtype
from treadle.ops.twins import slow

TARGET_MULTIPLE = 128
"""An accelerator rounds its number of targets up to a multiple of this, which suits its kernels and its allocator."""


class Head(NamedTuple):
    """logits = cap * tanh((weight @ hidden + bias) / cap)"""

    weight: Tensor
    """[V, D]"""
    bias: Tensor | None = None
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = at_least_fp32(linear(hidden, self.weight, self.bias))
        if self.cap is None:
            return logits
        return self.cap * torch.tanh(logits / self.cap)

    def cast(self, dtype: torch.dtype) -> "Head":
        """Without gradients, for an operator that takes its own."""
        weight = joined_cast([self.weight], dtype) if by_hand(self.weight) else self.weight.to(dtype)
        return Head(weight, None if self.bias is None else self.bias.to(dtype), self.cap)


def at_targets(weights: Tensor, *per_slot: Tensor) -> tuple[Tensor, ...]:
    """The loss weights and the other tensors, flattened from [B, T, ...] to [N, ...].

    Slots of weight 0 are left out, though an accelerator keeps a few. So the caller must still apply the weights.
    """
    flat = tuple(values.flatten(0, 1) for values in (weights, *per_slot))
    kept = target_slots(weights)
    if kept is None:
        return flat
    return tuple(values.index_select(0, kept) for values in flat)


def target_slots(weights: Tensor) -> Tensor | None:
    """The flat slots to compute, or None for all. Finding them on the host saves waiting for the device."""
    on_host = host_copy(weights)
    if on_host is None or slow():
        return None
    is_target = on_host.flatten() != 0
    slots = is_target.nonzero()[:, 0]
    if devices.is_accelerator(weights.device):
        count = max(1, math.ceil(len(slots) / TARGET_MULTIPLE)) * TARGET_MULTIPLE
        others = (~is_target).nonzero()[:, 0]
        slots = torch.cat([slots, others])[:count]
    if len(slots) == len(is_target):
        return None
    return devices.send(slots, weights.device)


def cross_entropy(
    hidden: Tensor, head: Head, targets: Tensor, weights: Tensor, z_weight: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Weighted sums over hidden [B, T, D] of the cross-entropy and of z_weight * logsumexp^2.

    The gradient of both flows through the first, so the caller must give them one divisor. `_plain_loss` is the
    definition; training runs `_ChunkedLoss`, whose gradient is derived by hand. A change to the loss needs both.
    """
    weights, hidden, targets = at_targets(weights, hidden, targets)
    if slow() or len(hidden) == 0:
        total, z_loss = _plain_loss(hidden, head, targets, weights, z_weight)
    elif product_dtype(hidden) == torch.float16:
        total, z_loss = _recomputed_loss(hidden, head, targets, weights, z_weight)
    else:
        training = torch.is_grad_enabled()  # asked here, as it is always off inside a Function
        total, z_loss = _ChunkedLoss.apply(hidden, *head, targets, weights, z_weight, training)
    return total - z_loss.detach(), z_loss.detach()


def _plain_loss(hidden: Tensor, head: Head, targets: Tensor, weights: Tensor, z_weight: float) -> tuple[Tensor, Tensor]:
    """The whole loss, and the part of it that is the z-loss."""
    logits = head.logits(hidden)
    z_loss = z_weight * (weights * logits.logsumexp(-1).square()).sum()
    loss = (weights * F.cross_entropy(logits, targets, reduction="none")).sum()
    return loss + z_loss, z_loss


def _recomputed_loss(
    hidden: Tensor, head: Head, targets: Tensor, weights: Tensor, z_weight: float
) -> tuple[Tensor, Tensor]:
    """For fp16, whose gradients are in range only once the loss scale has reached them, in the backward pass."""
    size = chunk_size(hidden, head)
    plain_loss = _compiled(_plain_loss)
    parts = []
    for x, target, weight in zip(hidden.split(size), targets.split(size), weights.split(size), strict=True):
        kernels.rows_vary(x, target, weight)
        sums = checkpoint(plain_loss, x, head, target, weight, z_weight, use_reentrant=False)
        parts.append(torch.stack(sums))
    total, z_loss = torch.stack(parts).sum(0)
    return total, z_loss


@torch.no_grad()
def log_probabilities(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """hidden [N, D], targets [N] -> [N]"""
    if len(hidden) == 0:
        return hidden.new_zeros(0)
    dtype = product_dtype(hidden)
    head = head.cast(dtype)
    parts = []
    for rows in chunks(hidden, head):
        x = hidden[rows].to(dtype)
        if _has_kernel(x, head):
            logsumexp, target_logit = softmax_loss(linear(x, head.weight, head.bias), targets[rows], None, 0.0)
            parts.append(target_logit - logsumexp)
        else:
            parts.append(head.logits(x).log_softmax(-1).gather(1, targets[rows, None])[:, 0])
    return torch.cat(parts)


def chunk_size(hidden: Tensor, head: Head) -> int:
    """Few enough tokens that their logits stay in a CPU's cache, yet enough to repay reading the head."""
    max_logits = 2**28 if devices.is_accelerator(hidden.device) else 2**21
    return max(256, max_logits // len(head.weight))


def chunks(hidden: Tensor, head: Head) -> Iterator[slice]:
    size = chunk_size(hidden, head)
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _has_kernel(x: Tensor, head: Head) -> bool:
    return by_kernel(x) and head.cap is None


def _compiled(function: Callable) -> Callable:
    """Only the number of tokens may vary. Having met the trial's small head, the compiler would generalise to any."""
    return kernels.compiled_operator(function, dynamic=False)


class _Chunk(NamedTuple):
    logsumexp: Tensor
    """[n, 1]"""
    target_logit: Tensor
    """[n, 1]"""
    grad_logits: Tensor | None
    """[n, V] in the dtype of the products: weight * (probs * (1 + 2 * z_weight * logsumexp) - one_hot(target))."""


def _chunk_in_place(x: Tensor, head: Head, target: Tensor, weight: Tensor, z_weight: float, training: bool) -> _Chunk:
    """Without a compiler, each operator is a pass over the logits. They share one array."""
    logits = head.logits(x)
    # The softmax overwrites the logits, so whatever else needs them comes first.
    cap_slope = None if head.cap is None else 1 - (logits / head.cap).square()
    max_logit = logits.amax(-1, keepdim=True)
    target_logit = logits.gather(1, target)
    probs = torch.softmax(logits, -1, out=logits)
    # From the likeliest token, whose probability cannot underflow.
    logsumexp = max_logit - probs.amax(-1, keepdim=True).log()
    if not training:
        return _Chunk(logsumexp, target_logit, None)
    grad_logits = probs.mul_(weight * (1 + 2 * z_weight * logsumexp))
    grad_logits.scatter_add_(1, target, -weight.to(logits.dtype))
    if cap_slope is not None:
        grad_logits.mul_(cap_slope)
    return _Chunk(logsumexp, target_logit, grad_logits.to(x.dtype))


def _chunk_by_kernel(x: Tensor, head: Head, target: Tensor, weight: Tensor, z_weight: float, training: bool) -> _Chunk:
    logits = linear(x, head.weight, head.bias)
    logsumexp, target_logit = softmax_loss(logits, target[:, 0], weight[:, 0] if training else None, z_weight)
    return _Chunk(logsumexp[:, None], target_logit[:, None], logits if training else None)


def _chunk_compiled(x: Tensor, head: Head, target: Tensor, weight: Tensor, z_weight: float, training: bool) -> _Chunk:
    products = F.linear(x, head.weight, head.bias)
    kernels.rows_vary(products, target, weight)
    return _Chunk(*_compiled(softmax_gradient)(products, head.cap, target, weight, z_weight))


def _chunk_function(hidden: Tensor, head: Head, training: bool) -> Callable[..., _Chunk]:
    if training and kernels.current().compile and devices.is_accelerator(hidden.device):
        return _chunk_compiled
    if _has_kernel(hidden, head):
        return _chunk_by_kernel
    return _chunk_in_place


def logit_gradients(x: Tensor, head: Head, targets: Tensor, weights: Tensor) -> Tensor:
    """x [n, D] -> [n, V] in its dtype: the gradient of weights [n] times the cross-entropy."""
    run_chunk = _chunk_function(x, head, training=True)
    chunk = run_chunk(x, head, targets[:, None], weights[:, None], z_weight=0.0, training=True)
    assert chunk.grad_logits is not None
    return chunk.grad_logits


def softmax_gradient(
    products: Tensor, cap: float | None, target: Tensor, weight: Tensor, z_weight: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of a `_Chunk`. It compiles to one kernel, which reads the logits twice and writes their gradient."""

    def capped(values: Tensor) -> Tensor:
        values = at_least_fp32(values)
        return values if cap is None else cap * torch.tanh(values / cap)

    logits = capped(products)
    # Spelled out, the compiler finds the maximum and the sum in one pass. `logsumexp` would take two.
    max_logit = logits.amax(-1, keepdim=True)
    exps = (logits - max_logit).exp()
    total = exps.sum(-1, keepdim=True)
    logsumexp = max_logit + total.log()
    is_target = torch.arange(logits.shape[1], device=logits.device) == target
    grad_logits = weight * (exps * ((1 + 2 * z_weight * logsumexp) / total) - is_target.to(logits.dtype))
    if cap is not None:
        grad_logits = grad_logits * (1 - (logits / cap).square())
    return logsumexp, capped(products.gather(1, target)), grad_logits.to(products.dtype)


class HeadGradients:
    """Takes the gradient of the logits back to the hidden states, the weight and the bias, a chunk at a time."""

    def __init__(self, hidden: Tensor, head: Head, wanted: Sequence[bool]) -> None:
        """`head` is in the dtype of the products. `wanted` says which of the three gradients are needed."""
        wants_hidden, self._wants_weight, wants_bias = wanted
        self._head = head
        self.hidden = torch.empty_like(hidden) if wants_hidden else None
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        if wants_bias and head.bias is not None:
            self.bias = at_least_fp32(torch.zeros_like(head.bias))

    def add(self, rows: slice, x: Tensor, grad_logits: Tensor) -> None:
        """x [n, D] holds these rows of the hidden states; grad_logits [n, V]."""
        if self.hidden is not None:
            self.hidden[rows] = matmul(grad_logits, self._head.weight)
        if self._wants_weight:
            self.weight = add_weight_gradient(self.weight, grad_logits, x)
        if self.bias is not None:
            self.bias += grad_logits.sum(0)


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
    ) -> tuple[Tensor, Tensor]:
        dtype = product_dtype(head_weight)
        head = Head(head_weight, bias, cap).cast(dtype)
        sum_dtype = torch.promote_types(dtype, torch.float32)
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        gradients = HeadGradients(hidden, head, wanted)

        run_chunk = _chunk_function(hidden, head, training)
        size = chunk_size(hidden, head)
        if run_chunk is not _chunk_in_place and dtype.itemsize == 2:
            size *= 2  # no logits are stored in fp32, so this takes the same memory

        loss, z_loss = hidden.new_zeros(2, dtype=sum_dtype).unbind()
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            x = hidden[rows].to(dtype)  # [n, D]
            weight = loss_weights[rows, None]  # [n, 1]
            logsumexp, target_logit, grad_logits = run_chunk(x, head, targets[rows, None], weight, z_weight, training)
            z_loss = z_loss + z_weight * (weight * logsumexp.square()).sum()
            loss = loss + (weight * (logsumexp - target_logit)).sum()
            if grad_logits is not None:
                gradients.add(rows, x, grad_logits)
            del grad_logits  # so that the next chunk can reuse the memory

        ctx.save_for_backward(gradients.hidden, gradients.weight, gradients.bias)
        ctx.mark_non_differentiable(z_loss)
        return loss + z_loss, z_loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Not in place: a pipeline that splits the backward pass calls this twice.
        scaled = [None if grad is None else grad * scale for grad in ctx.saved_tensors]
        return *scaled, None, None, None, None, None
