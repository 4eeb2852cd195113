"""Whole documents side by side in rows of one width."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from treadle.batch import PADDING, Batch
from treadle.data.stream import Rows


@dataclass(frozen=True)
class Extents:
    """Document n is ids[starts[n] : starts[n] + lengths[n]]."""

    ids: Any
    """Slices to numpy arrays."""
    starts: np.ndarray
    lengths: np.ndarray
    trained: np.ndarray | None = None
    """Beside `ids`: True for a token that is a target. Without it, every token is."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, chosen: Any) -> "Extents":
        return replace(self, starts=self.starts[chosen], lengths=self.lengths[chosen])


def first_fit_decreasing(lengths: np.ndarray, seq_len: int) -> list[list[int]]:
    """Each row's documents. The longest goes first, ties in order, each into the earliest row that has room."""
    if len(lengths) and lengths.max() > seq_len:
        raise ValueError(f"a document of {lengths.max()} tokens does not fit in a row of {seq_len}")
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    rows: list[list[int]] = []
    # Lengths only fall, so a row with room for one document has room for the next. No row is ever searched for.
    roomy: list[tuple[int, int]] = []  # (row, room)
    tight: list[tuple[int, int]] = []  # (-room, row)
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        while tight and -tight[0][0] >= length:
            room, row = heapq.heappop(tight)
            heapq.heappush(roomy, (row, -room))
        row, room = heapq.heappop(roomy) if roomy else (len(rows), seq_len)
        if row == len(rows):
            rows.append([])
        rows[row].append(document)
        heapq.heappush(tight, (length - room, row))
    return rows


class Packed(Rows):
    """Each document attends to itself alone, counts its positions from 0, and predicts nothing of the next."""

    def __init__(
        self, documents: Extents, seq_len: int, pad_id: int = 0, rows: Sequence[Sequence[int]] | None = None
    ) -> None:
        """`rows` lists each row's documents. Default: first-fit decreasing."""
        self.documents, self.seq_len, self.pad_id = documents, seq_len, pad_id
        self.rows = first_fit_decreasing(documents.lengths, seq_len) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray) -> Batch:
        source, shape = self.documents, (len(indices), self.seq_len)
        tokens, documents = np.full(shape, self.pad_id, np.int64), np.full(shape, PADDING, np.int64)
        positions, weights = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        for row, index in enumerate(indices.tolist()):
            slot = 0
            for number, document in enumerate(self.rows[index]):
                start, length = int(source.starts[document]), int(source.lengths[document])
                slots = np.s_[row, slot : slot + length]
                tokens[slots], documents[slots] = source.ids[start : start + length], number
                positions[slots] = np.arange(length)
                weights[slots][:-1] = 1 if source.trained is None else source.trained[start + 1 : start + length]
                slot += length
        return Batch(
            tokens=torch.from_numpy(tokens),
            targets=torch.from_numpy(np.roll(tokens, -1, 1)),
            weights=torch.from_numpy(weights),
            documents=torch.from_numpy(documents),
            positions=torch.from_numpy(positions),
            begin_alike=True,
        )
