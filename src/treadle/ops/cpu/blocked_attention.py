"""Causal attention on a CPU as plain matrix products, a block of queries at a time.

PyTorch's fused CPU kernel works through keys 512 at a time, masked or not, and runs the softmax twice. Here a block of
queries meets only the keys that it can see, and its weights are kept for the backward pass.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

BLOCK = 64


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    """q [B, T, H, E]; k, v [B, T, G, E] -> [B, T, H, E]. Each row is one document."""
    rows, length, _, size = q.shape
    groups = k.shape[2]
    # The heads that share a key head become further queries of it: [B*G, T*R, E] against [B*G, T, E].
    q, k, v = (x.unflatten(2, (groups, -1)).transpose(1, 2).reshape(rows * groups, -1, size) for x in (q, k, v))
    mixed = _Blocked.apply(q, k, v, scale, window or length)
    return mixed.view(rows, groups, length, -1, size).transpose(1, 2).flatten(2, 3)


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        sharing, kept, mixed = q.shape[1] // k.shape[1], [], []
        for queries, keys in _blocks(k.shape[1], sharing, window):
            count, reach = (queries.stop - queries.start) // sharing, keys.stop - keys.start
            scores = torch.baddbmm(
                _bias(count, reach, sharing, window, q.dtype), q[:, queries], k[:, keys].mT, alpha=scale
            )
            weights = torch.softmax(scores, -1, out=scores)
            mixed.append(weights @ v[:, keys])
            if any(ctx.needs_input_grad):
                kept.append(weights)
        ctx.save_for_backward(q, k, v, *kept)
        ctx.scale, ctx.blocks = scale, list(_blocks(k.shape[1], sharing, window))
        return torch.cat(mixed, 1) if len(mixed) > 1 else mixed[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for (queries, keys), weights in zip(ctx.blocks, kept, strict=True):
            grad_v[:, keys].add_(weights.mT @ grad[:, queries])
            grad_scores = torch._softmax_backward_data(grad[:, queries] @ v[:, keys].mT, weights, -1, q.dtype)
            torch.mul(grad_scores @ k[:, keys], ctx.scale, out=grad_q[:, queries])
            grad_k[:, keys].add_(grad_scores.mT @ q[:, queries], alpha=ctx.scale)
        return grad_q, grad_k, grad_v, None, None


def _blocks(length: int, sharing: int, window: int) -> Iterator[tuple[slice, slice]]:
    count = max(1, round(length / BLOCK))
    for block in range(count):
        start, stop = block * length // count, (block + 1) * length // count
        yield slice(start * sharing, stop * sharing), slice(max(0, start - window + 1), stop)


@functools.lru_cache(256)
def _bias(queries: int, keys: int, sharing: int, window: int, dtype: torch.dtype) -> Tensor:
    """0 where a query sees a key, else -inf. The queries are the last of the keys."""
    distance = torch.arange(keys - queries, keys).repeat_interleave(sharing)[:, None] - torch.arange(keys)
    return torch.zeros(distance.shape, dtype=dtype).masked_fill_((distance < 0) | (distance >= window), -torch.inf)
