"""Whole documents side by side in rows of one width."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from treadle.batch import PADDING, Batch
from treadle.data.documents import NO_LABEL, Extents
from treadle.data.stream import Rows


def first_fit_decreasing(lengths: np.ndarray, seq_len: int) -> list[list[int]]:
    """Each row's documents. The longest goes first, ties in order, each into the earliest row that has room."""
    if len(lengths) and lengths.max() > seq_len:
        raise ValueError(f"a document of {lengths.max()} tokens does not fit in a row of {seq_len}")
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    rows: list[list[int]] = []
    # Lengths only fall, so a row with room for one document has room for the next. No row is ever searched for.
    roomy: list[tuple[int, int]] = []  # (row, room): the earliest comes first
    tight: list[tuple[int, int]] = []  # (-room, row): the emptiest comes first
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        while tight and -tight[0][0] >= length:
            negative_room, row = heapq.heappop(tight)
            heapq.heappush(roomy, (row, -negative_room))
        if roomy:
            row, room = heapq.heappop(roomy)
        else:
            row, room = len(rows), seq_len
            rows.append([])
        rows[row].append(document)
        heapq.heappush(tight, (length - room, row))
    return rows


def next_fit(lengths: np.ndarray, seq_len: int, most_documents: int = 0) -> list[range]:
    """Each row's documents, in their own order. A row takes documents until one does not fit, or it has the most."""
    ends = np.cumsum(lengths)
    rows = []
    first = 0
    tokens_before = 0
    while first < len(ends):
        stop = int(ends.searchsorted(tokens_before + seq_len, side="right"))
        if most_documents:
            stop = min(stop, first + most_documents)
        rows.append(range(first, stop))
        first = stop
        tokens_before = ends[stop - 1]
    return rows


class Packed(Rows):
    """Each document attends to itself alone, counts its positions from 0, and predicts nothing of the next."""

    def __init__(
        self, documents: Extents, seq_len: int, pad_id: int = 0, rows: Sequence[Sequence[int]] | None = None
    ) -> None:
        """`rows` lists each row's documents. Default: first-fit decreasing."""
        self.documents = documents
        self.seq_len = seq_len
        self.pad_id = pad_id
        self.rows = first_fit_decreasing(documents.lengths, seq_len) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def origin(self, index: int) -> dict[str, Any]:
        return {"row": index, "documents": [int(document) for document in self.rows[index]]}

    def take(self, indices: np.ndarray) -> Batch:
        source = self.documents
        shape = (len(indices), self.seq_len)
        tokens = np.full(shape, self.pad_id, np.int64)
        documents = np.full(shape, PADDING, np.int64)
        positions = np.zeros(shape, np.int64)
        weights = np.zeros(shape, np.float32)
        for row, index in enumerate(indices.tolist()):
            slot = 0
            for number, document in enumerate(self.rows[index]):
                start = int(source.starts[document])
                length = int(source.lengths[document])
                slots = np.s_[row, slot : slot + length]
                tokens[slots] = source.ids[start : start + length]
                documents[slots] = number
                positions[slots] = np.arange(length)
                # A slot's weight is that of the next token, so the last slot has none.
                if source.trained is None:
                    weights[slots][:-1] = 1
                else:
                    weights[slots][:-1] = source.trained[start + 1 : start + length]
                slot += length
        return Batch(
            tokens=torch.from_numpy(tokens),
            targets=torch.from_numpy(np.roll(tokens, -1, 1)),
            weights=torch.from_numpy(weights),
            documents=torch.from_numpy(documents),
            positions=torch.from_numpy(positions),
            begin_alike=True,
        )


class DocumentRows(Packed):
    """Documents keep their order. A label is the target of its document's first slot, or for a decoder its last."""

    def __init__(self, documents: Extents, seq_len: int, most_documents: int = 0, causal: bool = False) -> None:
        self.causal = causal
        documents = documents.cut(seq_len)
        room_needed = np.where(documents.pieces(), seq_len, documents.lengths)  # a piece has a row to itself
        super().__init__(documents, seq_len, rows=next_fit(room_needed, seq_len, most_documents))
        self.labels = documents.label_numbers()

    def take(self, indices: np.ndarray) -> Batch:
        batch = super().take(indices)
        documents = [document for index in indices for document in self.rows[index]]
        targets = torch.full_like(batch.tokens, NO_LABEL)
        targets[label_slots(batch, self.causal)] = torch.from_numpy(self.labels[documents])
        return replace(batch, targets=targets.clamp(min=0), weights=(targets != NO_LABEL).float())


def label_slots(batch: Batch, causal: bool) -> torch.Tensor:
    """[B, T] True at each document's first slot. A causal model has seen the whole text only at the last."""
    is_first = batch.positions == 0  # padding too
    return batch.real & (is_first.roll(-1, 1) if causal else is_first)
