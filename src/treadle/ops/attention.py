"""Attention within documents and windows. B rows, T slots, H query heads, G key heads, E head size."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batch import PADDING, host_copy
from treadle.ops import device as devices
from treadle.ops import kernels
from treadle.ops.cpu.attention import FusedAttention, Spans, spans_of
from treadle.ops.cpu.blocked_attention import blocked_attention
from treadle.ops.layers import at_least_fp32, by_hand, by_kernel
from treadle.ops.twins import slow

BLOCKED_LENGTHS = range(80, 1025)
"""For `blocked_attention`. Below these the fused kernel is as fast; above them nearly so, in far less memory."""


class Buckets(NamedTuple):
    """Documents of similar length, padded to the longest of their bucket and laid end to end."""

    slots: Tensor
    """For each bucketed slot, the flat slot that it reads."""
    places: Tensor
    """[B*T] for each flat slot, where its result lies."""
    lengths: list[Tensor]
    """The documents' lengths in each bucket, longest first."""


class Mask:
    """Which keys each query sees. One is made for a forward pass and shared by the layers, with what it has cached."""

    def __init__(
        self,
        documents: Tensor,
        *,
        causal: bool = True,
        window: int | None = None,
        earlier: Tensor | None = None,
        starts: Sequence[int] | None = None,
    ) -> None:
        """A query sees keys of its own document at a distance below `window`. Results at padding mean nothing.

        With a KV cache, `starts` tells at which key each row's queries begin: see `Cache.begin`. In training after a
        shared context, the queries are the last of the keys, and `earlier` [B, L] tells which of the others are tokens.
        """
        self.documents = documents
        self.causal = causal
        self.window = window
        self.earlier = earlier
        self.starts = starts
        self._visible_in_cache: Tensor | None = None
        # An accelerator's mask is built here, not on first use, so that it stays outside the compiled blocks.
        self.unmasked = False
        self.flex_mask: Any = None
        self.bias: Tensor | None = None
        if devices.is_accelerator(documents.device) and starts is None and earlier is None and not slow():
            self._prepare_for_accelerator()

    def _prepare_for_accelerator(self) -> None:
        """Chooses among no mask, a block mask for flex attention, and a bias that SDPA adds to the scores."""
        length = self.documents.shape[1]
        windowed = self.window is not None and self.window < length
        if not windowed and self.whole_rows:
            self.unmasked = True
        elif kernels.current().attention == "flex" and length >= kernels.FLEX_MIN_LENGTH:
            self.flex_mask = self.block_mask()
        else:
            # Given booleans, SDPA would make this in each layer, and store each for the backward pass.
            visible = self.dense()
            self.bias = torch.full_like(visible, -torch.inf, dtype=kernels.current().dtype).masked_fill_(visible, 0)

    def dense(self, keys: int | None = None) -> Tensor:
        """[B, 1, T, keys] True where a query sees a key. More keys than slots are a cache of the same document."""
        length = self.documents.shape[1]
        if keys is None:
            keys = length
        if self.starts is not None:
            return self._cached_keys(keys)
        visible = _visible_by_distance(length, keys, self.causal, self.window, self.documents.device)  # [T, keys]
        if keys == length:
            same_document = self.documents[:, :, None] == self.documents[:, None, :]  # [B, T, T]
            return (visible & same_document)[:, None]
        if self.earlier is None:
            return visible[None, None]
        real_keys = F.pad(self.earlier, (0, length), value=True)  # [B, keys]
        return (visible & real_keys[:, None])[:, None]

    def _cached_keys(self, keys: int) -> Tensor:
        """`dense` for a KV cache."""
        if self._visible_in_cache is None:
            device = self.documents.device
            starts = torch.tensor(self.starts, device=device)[:, None]
            slots = starts + torch.arange(self.documents.shape[1], device=device)  # [B, T]
            slots = slots.where(self.documents != PADDING, starts)  # so that padding too sees some key
            key_slots = torch.arange(keys, device=device)
            visible = key_slots <= slots[..., None]  # [B, T, keys]
            if self.window is not None:
                visible &= key_slots > slots[..., None] - self.window
            self._visible_in_cache = visible[:, None]
        return self._visible_in_cache

    def block_mask(self) -> Any:
        """The mask in the form that flex attention takes. It knows nothing of a KV cache."""
        from torch.nn.attention.flex_attention import create_block_mask  # slow to import, and a CPU never needs it

        documents, causal = self.documents, self.causal
        rows, length = documents.shape
        # A tensor, so that a window which grows during training compiles once.
        window = torch.full((), self.window or length, device=documents.device)

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            visible = documents[row, query] == documents[row, key]
            visible = visible & ((query - key).abs() < window)
            if causal:
                visible = visible & (key <= query)
            return visible

        create = kernels.compiled_operator(create_block_mask)
        return create(sees, rows, None, length, length, device=documents.device)

    @functools.cached_property
    def whole_rows(self) -> bool:
        """Each row is one document, so documents need no mask. Causal attention never sees trailing padding."""
        documents = host_copy(self.documents)
        if documents is None:  # a mask costs less than waiting for the device
            return False
        in_first_document = documents == documents[:, :1]
        if self.causal:
            in_first_document |= documents == PADDING
        return bool(in_first_document.all())

    @functools.cached_property
    def spans(self) -> Spans:
        return spans_of(self.documents)

    @functools.cached_property
    def buckets(self) -> Buckets:
        starts, lengths = _documents_longest_first(self.documents)
        bucket_slots = []
        bucket_lengths = []
        places = torch.zeros(self.documents.numel(), dtype=torch.long)
        filled = 0
        while len(lengths):
            longest = int(lengths[0])
            count = int((lengths >= 0.8 * longest - 8).sum())  # a little padding costs less than another call
            offsets = torch.arange(longest)
            real = offsets < lengths[:count, None]  # [count, longest]
            slots = starts[:count, None] + offsets.where(real, 0)  # padding repeats the document's first slot
            places[slots[real]] = filled + real.flatten().nonzero()[:, 0]
            filled += slots.numel()
            bucket_slots.append(slots.flatten())
            bucket_lengths.append(lengths[:count])
            starts = starts[count:]
            lengths = lengths[count:]
        return Buckets(torch.cat(bucket_slots), places, bucket_lengths)


def _documents_longest_first(documents: Tensor) -> tuple[Tensor, Tensor]:
    """Each document's first flat slot, and its length."""
    is_start = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True).flatten()
    starts = is_start.nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([len(is_start)]))
    real = documents.flatten()[starts] != PADDING
    lengths, order = lengths[real].sort(descending=True, stable=True)
    return starts[real][order], lengths


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, *, scale: float | None = None, dropout: float = 0.0) -> Tensor:
    """q [B, T, H, E]; k, v [B, T or more, G, E] -> [B, T, H, E]."""
    if scale is None:
        scale = q.shape[-1] ** -0.5
    q, k = q.to(v.dtype), k.to(v.dtype)
    if slow() or kernels.current().attention == "math":
        return _definition(q, k, v, mask.dense(k.shape[1]), scale, dropout)
    if mask.starts is not None:
        return _attend_to_cache(q, k, v, mask, scale)
    if k.shape[1] > q.shape[1]:
        return _sdpa(q, k, v, mask.dense(k.shape[1]), scale, dropout)
    if devices.is_accelerator(q.device):
        return _attend_on_accelerator(q, k, v, mask, scale, dropout)
    if by_kernel(q) and kernels.current().cpu_attention and not dropout:
        return FusedAttention.apply(q, k, v, mask.spans, mask.causal, mask.window, scale)
    if mask.whole_rows:
        return _attend_within_rows(q, k, v, mask, None, scale, dropout)
    return _attend_by_bucket(q, k, v, mask, scale, dropout)


def _attend_on_accelerator(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
    if mask.unmasked:
        return _sdpa(q, k, v, None, scale, dropout, causal=mask.causal)
    if mask.flex_mask is not None and not dropout:
        return flex(q, k, v, mask.flex_mask, scale)
    visible = mask.dense() if mask.bias is None else mask.bias.to(q.dtype)
    return _sdpa(q, k, v, visible, scale, dropout)


def flex(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, scale: float) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention  # slow to import, and a CPU never needs it

    kernel: Any = flex_attention
    if not torch.compiler.is_compiling():  # it has a fused kernel only when compiled
        kernel = kernels.compiled_operator(flex_attention)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return kernel(q, k, v, block_mask=block_mask, scale=scale, enable_gqa=True).transpose(1, 2)


def _attend_to_cache(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> Tensor:
    assert mask.starts is not None
    length = q.shape[1]
    if not any(mask.starts) and length <= (mask.window or length):  # a prompt's first pass needs no mask
        return _sdpa(q, k[:, :length], v[:, :length], None, scale, 0.0, causal=True)
    visible = mask.dense(k.shape[1])
    if mask.window:  # no query sees the keys before this one
        first = max(0, min(mask.starts) + 1 - mask.window)
        k, v, visible = k[:, first:], v[:, first:], visible[..., first:]
    if length > 1:
        return _sdpa(q, k, v, visible, scale, 0.0)
    # One query a row. The heads that share a key head pass for its queries, so that the cache is read only once.
    grouped = q[:, 0].unflatten(1, (k.shape[2], -1))  # [B, G, H / G, E]
    output = F.scaled_dot_product_attention(grouped, k.transpose(1, 2), v.transpose(1, 2), visible, scale=scale)
    return output.flatten(1, 2)[:, None]


def _attend_by_bucket(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
    """Gives each document a row of its own, so that the cost follows the documents' lengths, not the packed row's."""
    buckets = mask.buckets
    sizes = [len(lengths) * int(lengths[0]) for lengths in buckets.lengths]

    def by_bucket(x: Tensor) -> tuple[Tensor, ...]:
        return x.flatten(0, 1).index_select(0, buckets.slots).split(sizes)

    outputs = []
    for lengths, *qkv in zip(buckets.lengths, by_bucket(q), by_bucket(k), by_bucket(v), strict=True):
        queries, keys, values = (x.unflatten(0, (len(lengths), -1)) for x in qkv)
        output = _attend_within_rows(queries, keys, values, mask, lengths, scale, dropout)
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, buckets.places).view(q.shape)


def _attend_within_rows(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, lengths: Tensor | None, scale: float, dropout: float
) -> Tensor:
    """Each row is one document, of the given length if it is padded."""
    length = q.shape[1]
    windowed = mask.window is not None and mask.window < length
    blocked_pays = windowed or length in BLOCKED_LENGTHS
    if mask.causal and blocked_pays and by_hand(q) and not dropout:
        with torch.autocast("cpu", enabled=False):  # its many shapes would each leave a bf16 kernel behind
            output = blocked_attention(at_least_fp32(q), at_least_fp32(k), at_least_fp32(v), scale, mask.window)
        return output.to(q.dtype)
    if mask.causal and not windowed:
        return _sdpa(q, k, v, None, scale, dropout, causal=True)

    visible = None
    if windowed:
        visible = _visible_by_distance(length, length, mask.causal, mask.window, q.device)
    if not mask.causal and lengths is not None:
        real_keys = (torch.arange(length) < lengths[:, None])[:, None, None]  # [B, 1, 1, T]
        visible = real_keys if visible is None else visible & real_keys
    return _sdpa(q, k, v, visible, scale, dropout)


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, dropout: float, causal: bool = False
) -> Tensor:
    """PyTorch's fused kernel, which wants the heads before the slots."""
    takes_flash = kernels.current().flash and visible is None
    if devices.is_accelerator(q.device) and not takes_flash:
        # Its other fused kernel refuses grouped heads, and what is left would make the whole [T, T] matrix.
        k, v = _for_each_head(k, q), _for_each_head(v, q)
    gqa = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, visible, dropout, is_causal=causal, scale=scale, enable_gqa=gqa)
    return output.transpose(1, 2)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values [B, T, G, E] -> [B, T, H, E]"""
    heads_per_group = q.shape[2] // x.shape[2]
    return x[:, :, :, None].expand(-1, -1, -1, heads_per_group, -1).flatten(2, 3)


def _definition(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, dropout: float) -> Tensor:
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    scores = torch.einsum("bihe,bjhe->bhij", q, k) * scale
    probs = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    probs = F.dropout(probs, dropout)
    return torch.einsum("bhij,bjhe->bihe", probs, v)


def _visible_by_distance(queries: int, keys: int, causal: bool, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys]; the queries are the last of the keys."""
    own_key = keys - queries  # the diagonal on which a query meets itself
    reach = (window or keys) - 1
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).triu_(own_key - reach)
    return visible.tril_(own_key if causal else own_key + reach)
