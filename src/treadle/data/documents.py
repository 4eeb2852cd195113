"""An encoder's documents, which stay where they are stored, and the rows that they are packed into, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from treadle.batch import Batch
from treadle.data.packing import Extents, Packed
from treadle.data.stream import Rows
from treadle.seeds import numpy_generator

NO_LABEL = -1
START, LENGTH, ARRAY, LABEL, ALONE = range(5)
ARRAY_SPAN = 2**44


@dataclass(frozen=True)
class Documents:
    arrays: tuple[Any, ...]
    """Each slices to a numpy array of ids."""
    table: np.ndarray
    """[documents, 5]: where each starts, its length, its array, its label, and whether it needs a row to itself."""

    @staticmethod
    def within(array: Any, starts: Any, stops: Any, labels: Any = NO_LABEL) -> Documents:
        table = np.zeros((len(starts), 5), np.int64)
        table[:, START], table[:, LENGTH], table[:, LABEL] = starts, np.subtract(stops, starts), labels
        return Documents((array,), table)

    @staticmethod
    def of(documents: Sequence[Any], labels: Any = NO_LABEL) -> Documents:
        """From the ids of each."""
        ends = np.cumsum([0, *map(len, documents)])
        return Documents.within(np.concatenate(documents), ends[:-1], ends[1:], labels)

    @staticmethod
    def join(parts: Sequence[Documents]) -> Documents:
        table = np.concatenate([part.table for part in parts])
        arrays_before = np.cumsum([0, *(len(part.arrays) for part in parts[:-1])])
        table[:, ARRAY] += arrays_before.repeat([len(part) for part in parts])
        return Documents(tuple(array for part in parts for array in part.arrays), table)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, chosen: Any) -> Documents:
        return replace(self, table=self.table[chosen])

    @property
    def lengths(self) -> np.ndarray:
        return self.table[:, LENGTH]

    @property
    def labels(self) -> np.ndarray:
        return self.table[:, LABEL]

    def with_labels(self, labels: Any) -> Documents:
        table = self.table.copy()
        table[:, LABEL] = labels
        return replace(self, table=table)

    def shuffled(self, seed: int) -> Documents:
        return self[numpy_generator(seed, "documents").permutation(len(self))]

    def cut(self, limit: int) -> Documents:
        """A longer document becomes the fewest pieces that fit: of even size, the longer first, each in its own row."""
        pieces = -(-self.lengths // limit)
        table, count = self.table.repeat(pieces, axis=0), pieces.repeat(pieces)
        number = np.arange(len(table)) - (pieces.cumsum() - pieces).repeat(pieces)
        size, longer = np.divmod(table[:, LENGTH], count)
        table[:, START] += number * size + np.minimum(number, longer)
        table[:, LENGTH] = size + (number < longer)
        table[:, ALONE] |= count > 1
        return replace(self, table=table)


class _Arrays:
    """Several arrays as one: each begins at its own multiple of ARRAY_SPAN."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = arrays

    def __getitem__(self, span: slice) -> np.ndarray:
        number, start = divmod(span.start, ARRAY_SPAN)
        return self.arrays[number][start : start + span.stop - span.start]


class DocumentRows(Packed):
    """A row takes documents until one does not fit. A label is the target of its document's first slot."""

    def __init__(self, documents: Documents, seq_len: int) -> None:
        pieces = documents.cut(seq_len)
        room = np.cumsum(np.where(pieces.table[:, ALONE], seq_len, pieces.lengths))
        rows, first, used = [], 0, 0
        while first < len(room):
            rows.append(range(first, first := int(room.searchsorted(used + seq_len, side="right"))))
            used = room[first - 1]
        starts = pieces.table[:, ARRAY] * ARRAY_SPAN + pieces.table[:, START]
        super().__init__(Extents(_Arrays(pieces.arrays), starts, pieces.lengths), seq_len, rows=rows)
        self.labels = pieces.labels

    def take(self, indices: np.ndarray) -> Batch:
        batch = super().take(indices)
        targets = torch.full_like(batch.tokens, NO_LABEL)
        labels = self.labels[[document for index in indices for document in self.rows[index]]]
        targets[batch.real & (batch.positions == 0)] = torch.from_numpy(labels)
        return replace(batch, targets=targets.clamp(min=0), weights=(targets != NO_LABEL).float())


class RandomDocuments(Rows):
    """Seeded rows of one document each, which stand in for data in a plan or a benchmark."""

    def __init__(self, vocab_size: int, seq_len: int, labels: int = 0) -> None:
        self.vocab_size, self.seq_len, self.labels = vocab_size, seq_len, labels

    def __len__(self) -> int:
        return 2**20

    def take(self, indices: np.ndarray) -> Batch:
        rows = [numpy_generator(0, "row", n).integers(self.vocab_size, size=self.seq_len) for n in indices.tolist()]
        documents = Documents.of(rows, indices % self.labels if self.labels else NO_LABEL)
        return DocumentRows(documents, self.seq_len).take(np.arange(len(rows)))


def spread(count: int, share: float) -> np.ndarray:
    """[count] True at evenly spaced places, for this share of them."""
    return np.diff(np.floor(np.arange(count + 1) * share + 0.5)) > 0
