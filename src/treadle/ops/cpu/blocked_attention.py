"""Causal attention on a CPU as plain matrix products, a block of queries at a time.

PyTorch's fused CPU kernel works through keys 512 at a time, masked or not, and runs the softmax twice. Here a block of
queries meets only the keys that it can see, and its probabilities are kept for the backward pass.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

BLOCK = 64


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    """q [B, T, H, E]; k, v [B, T, G, E] -> [B, T, H, E]. Each row is one document."""
    rows, length, _, head_size = q.shape
    groups = k.shape[2]

    def by_group(x: Tensor) -> Tensor:
        return x.unflatten(2, (groups, -1)).transpose(1, 2).reshape(rows * groups, -1, head_size)

    # The H/G heads that share a key head become further queries of it: [B*G, T*H/G, E] against [B*G, T, E].
    output = _Blocked.apply(by_group(q), by_group(k), by_group(v), scale, window or length)
    return output.view(rows, groups, length, -1, head_size).transpose(1, 2).flatten(2, 3)


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        heads_per_group = q.shape[1] // k.shape[1]
        blocks = list(_blocks(k.shape[1], heads_per_group, window))
        saved_probs = []
        outputs = []
        for queries, keys in blocks:
            query_slots = (queries.stop - queries.start) // heads_per_group
            key_slots = keys.stop - keys.start
            bias = _bias(query_slots, key_slots, heads_per_group, window, q.dtype)
            scores = torch.baddbmm(bias, q[:, queries], k[:, keys].mT, alpha=scale)
            probs = torch.softmax(scores, -1, out=scores)
            outputs.append(probs @ v[:, keys])
            if any(ctx.needs_input_grad):
                saved_probs.append(probs)
        ctx.save_for_backward(q, k, v, *saved_probs)
        ctx.scale = scale
        ctx.blocks = blocks
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *saved_probs = ctx.saved_tensors
        grad_q = torch.empty_like(q)  # each query is in one block, so this is written and never added to
        grad_k = torch.zeros_like(k)
        grad_v = torch.zeros_like(v)
        for (queries, keys), probs in zip(ctx.blocks, saved_probs, strict=True):
            grad_v[:, keys].add_(probs.mT @ grad[:, queries])
            # The softmax's fused backward kernel has no public name.
            grad_scores = torch._softmax_backward_data(grad[:, queries] @ v[:, keys].mT, probs, -1, q.dtype)
            torch.mul(grad_scores @ k[:, keys], ctx.scale, out=grad_q[:, queries])
            grad_k[:, keys].add_(grad_scores.mT @ q[:, queries], alpha=ctx.scale)
        return grad_q, grad_k, grad_v, None, None


def _blocks(length: int, heads_per_group: int, window: int) -> Iterator[tuple[slice, slice]]:
    """The queries of each block of about BLOCK slots, and the keys that any of them sees."""
    count = max(1, round(length / BLOCK))
    for block in range(count):
        start = block * length // count
        stop = (block + 1) * length // count
        queries = slice(start * heads_per_group, stop * heads_per_group)
        keys = slice(max(0, start - window + 1), stop)
        yield queries, keys


@functools.lru_cache(256)
def _bias(queries: int, keys: int, heads_per_group: int, window: int, dtype: torch.dtype) -> Tensor:
    """0 where a query sees a key, else -inf. The queries are the last of the keys."""
    query_positions = torch.arange(keys - queries, keys).repeat_interleave(heads_per_group)
    distance = query_positions[:, None] - torch.arange(keys)
    masked = (distance < 0) | (distance >= window)
    return torch.zeros(distance.shape, dtype=dtype).masked_fill_(masked, -torch.inf)
