"""Packing a rank's rows anew, once it is known what a step holds."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from treadle.batch import Batch
from treadle.data.packing import first_fit_decreasing


def repacked(batches: Sequence[Batch], seq_len: int) -> Batch:
    """The same documents in as few rows of `seq_len` as first fit finds. A group stays whole and in order."""
    groups = [group for batch in batches for group in _groups(batch)]
    if not groups:
        return batches[0][:1].padded(1, seq_len)
    lengths = np.array([group.tokens.shape[1] for group in groups])
    rows = []
    for members in first_fit_decreasing(lengths, seq_len):
        rows.append(_side_by_side([groups[member] for member in members]).padded(1, seq_len))
    return Batch.stack(rows)


def _groups(batch: Batch) -> list[Batch]:
    """Each as a row without padding. In a batch that has no groups, each document is one."""
    groups = []
    for number in range(len(batch)):
        row = batch[number : number + 1]
        groups += [row.slots(start, stop) for start, stop in pairwise([0, *row.group_ends().tolist()])]
    return groups


def _side_by_side(groups: list[Batch]) -> Batch:
    """One row, in which documents and groups are numbered anew."""
    numbered = []
    documents_before = 0
    for number, group in enumerate(groups):
        _, documents = group.documents.unique_consecutive(return_inverse=True)
        documents = documents + documents_before
        numbered.append(replace(group, documents=documents, groups=torch.full_like(documents, number)))
        documents_before = int(documents.max()) + 1
    return Batch.joined(numbered, dim=1)
