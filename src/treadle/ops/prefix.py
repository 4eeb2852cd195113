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
from treadle.ops.twins import slow

LEAST_SAVING = 0.05
"""Of the slots. Below it, the copying around attention costs as much."""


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
    ids, width = batch.documents.flatten().numpy(), batch.tokens.shape[1]
    values = torch.stack([batch.tokens, batch.positions], -1).flatten(0, 1).numpy()
    slots = np.arange(len(ids))
    edges = [*np.flatnonzero((slots % width == 0) | (ids != np.roll(ids, 1))).tolist(), len(ids)]
    # In sorted order, a document has the most in common with its neighbour.
    spans = sorted(
        ((a, b) for a, b in pairwise(edges) if ids[a] != PADDING), key=lambda s: values[s[0] : s[1]].tobytes()
    )
    equals = slots.copy()
    for (first, first_stop), (second, second_stop) in pairwise(spans):
        reach = min(first_stop - first, second_stop - second)
        same = (values[first : first + reach] == values[second : second + reach]).all(1)
        common = reach if same.all() else same.argmin()
        equals[second : second + common] = equals[first : first + common]
    equals[ids == PADDING] = equals[0]
    distinct, sources = np.unique(equals, return_inverse=True)
    if len(distinct) > (1 - LEAST_SAVING) * len(ids):
        return None
    return SharedPrefix(torch.from_numpy(distinct), torch.from_numpy(sources).view(batch.tokens.shape))
