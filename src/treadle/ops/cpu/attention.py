"""The attention kernel of c/attention.c, for autograd. B rows, T slots, H query heads, G key heads, E head size."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batch import PADDING
from treadle.ops.cpu.compiled import call, first_order
from treadle.ops.cpu.heap import fresh

PADDING_RUN = 16
"""Padding attends within runs of this length, which costs little and keeps its results ordinary numbers."""


class Spans(NamedTuple):
    """Where the documents lie among the flat slots [B*T], longest first. They cover every slot."""

    starts: Tensor
    lengths: Tensor


def spans_of(documents: Tensor) -> Spans:
    is_start = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True)
    is_start[:, ::PADDING_RUN] |= documents[:, ::PADDING_RUN] == PADDING
    starts = is_start.flatten().nonzero()[:, 0]
    lengths, order = starts.diff(append=starts.new_tensor([documents.numel()])).sort(descending=True, stable=True)
    return Spans(starts[order], lengths)


class FusedAttention(torch.autograd.Function):
    """q [B, T, H, E]; k, v [B, T, G, E] -> [B, T, H, E]. It stores one number for each query, and no probabilities."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, causal: bool, window: int | None, scale: float
    ) -> Tensor:
        rows, length, heads, head_size = q.shape
        key_heads = k.shape[2]
        assert k.shape == v.shape == (rows, length, key_heads, head_size) and heads % key_heads == 0
        assert int(spans.lengths.sum()) == rows * length
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        ctx.problem = (len(spans.starts), *spans, heads, key_heads, head_size, causal, window or length, float(scale))
        output = fresh(*q.shape, like=q)
        logsumexp = q.new_empty(rows, length, heads, dtype=torch.float32)
        if call("attention", q.dtype, *ctx.problem, q, k, v, output, logsumexp, None, None, None, None):
            raise MemoryError
        ctx.save_for_backward(q, k, v, logsumexp)
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, logsumexp = ctx.saved_tensors
        grad_q, grad_k, grad_v = (fresh(*q.shape, like=q) for _ in range(3))
        if call(
            "attention", q.dtype, *ctx.problem, q, k, v, None, logsumexp, grad.contiguous(), grad_q, grad_k, grad_v
        ):
            raise MemoryError
        return grad_q, _by_key_head(grad_k, k), _by_key_head(grad_v, v), None, None, None, None


def _by_key_head(grad: Tensor, keys: Tensor) -> Tensor:
    """[B, T, H, E] -> [B, T, G, E], adding up the query heads that share a key head."""
    if grad.shape == keys.shape:
        return grad
    rows, length, key_heads, head_size = keys.shape
    total = fresh(*keys.shape, like=keys)
    call("sum_repeats", grad.dtype, rows * length * key_heads, grad.shape[2] // key_heads, head_size, grad, total)
    return total
