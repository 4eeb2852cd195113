"""Computing once what several documents begin with, such as a system prompt. B rows, T slots, U distinct tokens.

In a causal model, documents that begin alike have the same states until they part. Only attention needs each
document whole; everything else runs on the distinct tokens.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.batch import PADDING, Batch
from treadle.ops.cpu.product import rounded_rows
from treadle.ops.twins import slow

LEAST_SAVING = 0.05
"""The share of the slots that must be saved. Below it, the copying around attention costs as much."""


class SharedPrefix(NamedTuple):
    distinct: Tensor
    """[U] the flat slots that are computed."""
    sources: Tensor
    """[B, T] for each slot, which of those it equals."""

    def compact(self, x: Tensor) -> Tensor:
        """[B, T, ...] -> [1, U, ...]"""
        return x.flatten(0, 1).index_select(0, self.distinct)[None]

    def expand(self, x: Tensor) -> Tensor:
        """[1, U, ...] -> [B, T, ...]"""
        return x.squeeze(0).index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)


def find_sharing(batch: Batch) -> SharedPrefix | None:
    """None where it would not pay, or on an accelerator, which wants shapes that do not depend on the data."""
    if slow() or not batch.tokens.is_cpu:
        return None
    documents = batch.documents.flatten().numpy()
    inputs = torch.stack([batch.tokens, batch.positions], -1).flatten(0, 1).numpy()  # [B*T, 2]
    # In sorted order, a document has the most in common with its neighbour.
    spans = _document_spans(documents, width=batch.tokens.shape[1])
    spans.sort(key=lambda span: inputs[span].tobytes())

    same_as = np.arange(len(documents))  # for each slot, the slot that is computed in its place
    for first, second in pairwise(spans):
        common = _common_length(inputs[first], inputs[second])
        same_as[second.start : second.start + common] = same_as[first.start : first.start + common]
    same_as[documents == PADDING] = same_as[0]  # results at padding mean nothing, so any slot will do

    distinct, sources = np.unique(same_as, return_inverse=True)
    if len(distinct) > (1 - LEAST_SAVING) * len(documents):
        return None
    if torch.is_autocast_enabled("cpu"):  # bf16 products want few row counts, and would each pad their input
        distinct = np.pad(distinct, (0, rounded_rows(len(distinct)) - len(distinct)), mode="edge")
    return SharedPrefix(torch.from_numpy(distinct), torch.from_numpy(sources).view(batch.tokens.shape))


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
