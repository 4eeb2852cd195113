"""Computing once what several documents begin with, such as a system prompt. B rows, T slots, U distinct tokens.

In a causal model, documents that begin alike have the same states until they part. Only attention needs each
document whole; everything else runs on the distinct tokens.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.batch import PADDING, Batch, host_copy
from treadle.ops import device as devices
from treadle.ops.attention import Mask, attend
from treadle.ops.cpu.product import pads_bf16_rows, rounded_rows
from treadle.ops.twins import slow

LEAST_SAVING = 0.05
"""The share of the slots that must be saved. Below it, the copying around attention costs as much."""
ACCELERATOR_SIZES = 8
"""On an accelerator, U is rounded up to one of this many sizes, as each new shape may be compiled anew."""


class SharedPrefix(NamedTuple):
    distinct: Tensor
    """[U] the flat slots that are computed."""
    sources: Tensor
    """[B, T] for each slot, which of those it equals."""
    copies: Tensor
    """[1, U] how many tokens each stands for. It is 0 for those that only round U up."""

    def inputs(self, batch: Batch) -> Batch:
        """With the distinct tokens and their positions. Its documents, from which masks are made, stay [B, T]."""
        return replace(batch, tokens=self.compact(batch.tokens), positions=self.compact(batch.positions))

    def compact(self, x: Tensor) -> Tensor:
        """[B, T, ...] -> [1, U, ...]"""
        return x.flatten(0, 1).index_select(0, self.distinct)[None]

    def expand(self, x: Tensor) -> Tensor:
        """[1, U, ...] -> [B, T, ...]"""
        return x.squeeze(0).index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)


def attend_shared(q: Tensor, k: Tensor, v: Tensor, mask: Mask, prefix: SharedPrefix | None, **options: Any) -> Tensor:
    """As `attend`. With a prefix, q, k, v and the result are those of its distinct tokens."""
    if prefix is None:
        return attend(q, k, v, mask, **options)
    q, k, v = (prefix.expand(x.to(v.dtype)) for x in (q, k, v))
    return prefix.compact(attend(q, k, v, mask, **options))


def find_sharing(batch: Batch) -> SharedPrefix | None:
    """None where it would not pay. It reads the host's copy of the batch, so it never waits for the device."""
    device = batch.tokens.device
    # On an accelerator, only the prompts of pairs and groups save enough to be worth further shapes.
    if slow() or (devices.is_accelerator(device) and batch.groups is None):
        return None
    tokens, positions, documents = map(host_copy, (batch.tokens, batch.positions, batch.documents))
    if tokens is None or positions is None or documents is None:
        return None

    distinct, sources = np.unique(_same_as(tokens, positions, documents), return_inverse=True)
    slots = tokens.numel()
    size = _rounded_size(len(distinct), slots, device)
    if size > (1 - LEAST_SAVING) * slots:
        return None
    distinct = np.pad(distinct, (0, size - len(distinct)), mode="edge")
    copies = np.bincount(sources[documents.flatten().numpy() != PADDING], minlength=size)
    parts = (distinct, sources.reshape(tokens.shape), copies[None])
    return SharedPrefix(*(devices.send(torch.from_numpy(part), device) for part in parts))


def _rounded_size(distinct: int, slots: int, device: torch.device) -> int:
    if devices.is_accelerator(device):
        step = math.ceil(slots / ACCELERATOR_SIZES)
        return math.ceil(distinct / step) * step
    if torch.is_autocast_enabled("cpu") and pads_bf16_rows():  # here it is done once, not in each product
        return rounded_rows(distinct)
    return distinct


def _same_as(tokens: Tensor, positions: Tensor, document_ids: Tensor) -> np.ndarray:
    """[B*T] for each flat slot, the slot that is computed in its place."""
    documents = document_ids.flatten().numpy()
    inputs = torch.stack([tokens, positions], -1).flatten(0, 1).numpy()  # [B*T, 2]
    # In sorted order, a document has the most in common with its neighbour.
    spans = _document_spans(documents, width=tokens.shape[1])
    spans.sort(key=lambda span: inputs[span].tobytes())

    same_as = np.arange(len(documents))
    for first, second in pairwise(spans):
        common = _common_length(inputs[first], inputs[second])
        same_as[second.start : second.start + common] = same_as[first.start : first.start + common]
    same_as[documents == PADDING] = same_as[0]  # results at padding mean nothing, so any slot will do
    return same_as


def _document_spans(documents: np.ndarray, width: int) -> list[slice]:
    """Where each document lies among the flat slots [B*T] of rows this wide."""
    starts_row = np.arange(len(documents)) % width == 0
    id_changes = documents != np.roll(documents, 1)
    edges = [*np.flatnonzero(starts_row | id_changes).tolist(), len(documents)]
    return [slice(start, stop) for start, stop in pairwise(edges) if documents[start] != PADDING]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """For how many slots two documents begin alike."""
    shorter = min(len(first), len(second))
    same = (first[:shorter] == second[:shorter]).all(1)
    return shorter if same.all() else int(same.argmin())
