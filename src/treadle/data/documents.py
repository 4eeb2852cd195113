"""An encoder's documents, which stay where they are stored, and the rows that they are packed into, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from treadle.batch import PADDING, Batch
from treadle.data.stream import Rows
from treadle.seeds import numpy_generator

NO_LABEL = -1
START, LENGTH, ARRAY, LABEL, ALONE = range(5)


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

    def ids(self, index: int) -> np.ndarray:
        start, length, array, *_ = self.table[index].tolist()
        return self.arrays[array][start : start + length]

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


class DocumentRows(Rows):
    """A row takes documents until one does not fit. A label is the target of its document's first slot."""

    def __init__(self, documents: Documents, seq_len: int) -> None:
        self.documents, self.seq_len = documents.cut(seq_len), seq_len
        room = np.cumsum(np.where(self.documents.table[:, ALONE], seq_len, self.documents.lengths))
        self.firsts, used = [0], 0
        while self.firsts[-1] < len(room):
            self.firsts.append(int(room.searchsorted(used + seq_len, side="right")))
            used = room[self.firsts[-1] - 1]

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def take(self, indices: np.ndarray) -> Batch:
        tokens, targets, positions = np.zeros((3, len(indices), self.seq_len), np.int64)
        documents, weights = np.full(tokens.shape, PADDING), np.zeros(tokens.shape, np.float32)
        for row, index in enumerate(indices.tolist()):
            start = 0
            for number, document in enumerate(range(self.firsts[index], self.firsts[index + 1])):
                ids, label = self.documents.ids(document), self.documents.labels[document]
                slots = row, slice(start, start + len(ids))
                tokens[slots], documents[slots], positions[slots] = ids, number, np.arange(len(ids))
                if label != NO_LABEL:
                    targets[row, start], weights[row, start] = label, 1
                start += len(ids)
        fields = {"tokens": tokens, "targets": targets, "weights": weights, "documents": documents}
        return Batch(**{name: torch.from_numpy(values) for name, values in (fields | {"positions": positions}).items()})  # type: ignore[arg-type]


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
