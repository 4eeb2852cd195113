"""Attention within documents and windows. B rows, T slots, H query heads, G key heads, E head size."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batch import PADDING
from treadle.ops.cpu.blocked_attention import blocked_attention
from treadle.ops.layers import by_hand
from treadle.ops.twins import slow

BLOCKED_LENGTHS = range(80, 1025)
"""Below these the fused kernel is as fast. Above them it is nearly so, and needs far less memory."""


class Buckets(NamedTuple):
    """Documents of like length, padded to the longest of their bucket and laid end to end."""

    slots: Tensor
    """For each bucketed slot, the flat slot that it reads."""
    places: Tensor
    """[B*T] for each flat slot, where its result lies."""
    lengths: list[Tensor]
    """The documents' lengths in each bucket, longest first."""


class Mask:
    """Who sees whom. Made once in a forward pass and shared by the layers, so what it works out is worked out once."""

    def __init__(
        self, documents: Tensor, *, causal: bool = True, window: int | None = None, earlier: Tensor | None = None
    ) -> None:
        """A query sees keys of its own document at a distance below `window`. Results at padding mean nothing.

        `earlier` [B, L] tells which cached keys are tokens, if some are padding.
        """
        self.documents, self.causal, self.window, self.earlier = documents, causal, window, earlier
        # An accelerator's mask is built here, not on first use, so that it stays outside the compiled blocks.
        self.blocks = self.block_mask() if has_flex(documents) and earlier is None else None
        self.square = self.dense() if self.blocks is None and not documents.is_cpu else None

    def dense(self, keys: int | None = None) -> Tensor:
        """[B, 1, T, keys]. More keys than slots are a cache: earlier tokens of the same document."""
        length = self.documents.shape[1]
        seen = _by_distance(length, keys or length, self.causal, self.window, self.documents.device)
        if keys in (None, length):
            return (seen & (self.documents[:, :, None] == self.documents[:, None, :]))[:, None]
        if self.earlier is None:
            return seen[None, None]
        return (seen & F.pad(self.earlier, (0, length), value=True)[:, None])[:, None]

    def block_mask(self) -> Any:
        from torch.nn.attention.flex_attention import create_block_mask

        documents, causal = self.documents, self.causal
        rows, length = documents.shape
        # A tensor, so that a window which grows during training compiles once.
        window = torch.full((), self.window or length, device=documents.device)

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            near = ((query - key).abs() < window) & (documents[row, query] == documents[row, key])
            return near & (key <= query) if causal else near

        create = _compiled(create_block_mask) if documents.is_cuda else create_block_mask
        return create(sees, rows, None, length, length, device=documents.device)

    @functools.cached_property
    def whole_rows(self) -> bool:
        """Each row is one document, so documents need no mask. Causal attention never sees trailing padding."""
        same = self.documents == self.documents[:, :1]
        return bool((same | (self.documents == PADDING) if self.causal else same).all())

    @functools.cached_property
    def buckets(self) -> Buckets:
        documents = self.documents
        begins = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True).flatten()
        starts = begins.nonzero()[:, 0]
        sizes = starts.diff(append=torch.tensor([len(begins)]))
        real = documents.flatten()[starts] != PADDING
        sizes, order = sizes[real].sort(descending=True, stable=True)
        starts = starts[real][order]
        slots: list[Tensor] = []
        lengths, places = [], torch.zeros(len(begins), dtype=torch.long)
        while len(sizes):
            longest = int(sizes[0])
            count = int((sizes >= 0.8 * longest - 8).sum())  # a little padding costs less than another call
            offsets = torch.arange(longest)
            inside = offsets < sizes[:count, None]
            read = starts[:count, None] + offsets * inside
            places[read[inside]] = sum(map(len, slots)) + inside.flatten().nonzero()[:, 0]
            slots.append(read.flatten())
            lengths.append(sizes[:count])
            starts, sizes = starts[count:], sizes[count:]
        return Buckets(torch.cat(slots), places, lengths)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, *, scale: float | None = None, dropout: float = 0.0) -> Tensor:
    """q [B, T, H, E]; k, v [B, T or more, G, E] -> [B, T, H, E]."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q, k = q.to(v.dtype), k.to(v.dtype)
    cached = k.shape[1] > q.shape[1]
    if slow():
        return _definition(q, k, v, mask.dense(k.shape[1]), scale, dropout)
    if mask.blocks is not None and not cached and not dropout and q.shape[-1] >= 16:
        return flex(q, k, v, mask.blocks, scale)
    if cached and q.shape[1] == 1 and mask.earlier is None:  # generating: the one query sees all that its window holds
        seen = slice(-(mask.window or 0), None)
        return _fused(q, k[:, seen], v[:, seen], None, scale, dropout)
    if cached or q.device.type != "cpu":
        seen_keys = mask.dense(k.shape[1]) if cached or mask.square is None else mask.square
        return _fused(q, k, v, seen_keys, scale, dropout)
    if mask.whole_rows:
        return _documents(q, k, v, mask, None, scale, dropout)
    # Cost follows the documents' lengths, not the square of the row's.
    slots, places, lengths = mask.buckets
    sizes = [len(bucket) * int(bucket[0]) for bucket in lengths]
    pieces = [x.flatten(0, 1).index_select(0, slots).split(sizes) for x in (q, k, v)]
    results = []
    for bucket, *qkv in zip(lengths, *pieces, strict=True):
        queries, keys, values = (x.unflatten(0, (len(bucket), -1)) for x in qkv)
        results.append(_documents(queries, keys, values, mask, bucket, scale, dropout).flatten(0, 1))
    return torch.cat(results).index_select(0, places).view(q.shape)


def has_flex(tensor: Tensor) -> bool:
    """Not while generating or scoring, where each new length would be compiled anew."""
    return tensor.is_cuda and not slow() and not torch.is_inference_mode_enabled()


def flex(q: Tensor, k: Tensor, v: Tensor, blocks: Any, scale: float) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    kernel: Any = _compiled(flex_attention) if q.is_cuda and not torch.compiler.is_compiling() else flex_attention
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return kernel(q, k, v, block_mask=blocks, scale=scale, enable_gqa=True).transpose(1, 2)


def _documents(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, lengths: Tensor | None, scale: float, dropout: float
) -> Tensor:
    """Each row is one document, of the given length if it is padded."""
    length = q.shape[1]
    windowed = mask.window is not None and mask.window < length
    if mask.causal and by_hand(q) and not dropout and (windowed or length in BLOCKED_LENGTHS):
        return blocked_attention(q, k, v, scale, mask.window)
    if mask.causal and not windowed:
        return _fused(q, k, v, None, scale, dropout, causal=True)
    seen = _by_distance(length, length, mask.causal, mask.window, q.device) if windowed else None
    if not mask.causal and lengths is not None:
        real = (torch.arange(length) < lengths[:, None])[:, None, None]
        seen = real if seen is None else seen & real
    return _fused(q, k, v, seen, scale, dropout)


def _fused(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, scale: float, dropout: float, causal: bool = False
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, seen, dropout, is_causal=causal, scale=scale, enable_gqa=True)
    return mixed.transpose(1, 2)


def _definition(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float, dropout: float) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bihe,bjhe->bhij", q, k) * scale
    weights = F.dropout(scores.masked_fill(~seen, -torch.inf).softmax(-1), dropout)
    return torch.einsum("bhij,bjhe->bihe", weights, v)


def _by_distance(queries: int, keys: int, causal: bool, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys]; the queries are the last of the keys."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    near = distance.abs() < (window or keys)
    return near & (distance >= 0) if causal else near


@functools.cache
def _compiled(function: Callable) -> Callable:
    return torch.compile(function)
