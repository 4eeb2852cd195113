"""Rows cut from a long array of tokens, and random rows that stand in for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from treadle.batch import PADDING, Batch
from treadle.data.documents import Extents
from treadle.data.packing import DocumentRows
from treadle.data.stream import ConcatRows, Rows, Stretch
from treadle.data.tokens.store import Tokens
from treadle.errors import InputError, SettingsError
from treadle.seeds import numpy_generator

MAX_HELD_OUT = 2**22
"""Bytes of running text, or else tokens. More would only make evaluation slow."""


@dataclass(frozen=True)
class Span:
    tokens: Tokens
    start: int
    stop: int

    @staticmethod
    def whole(tokens: Tokens) -> "Span":
        return Span(tokens, 0, len(tokens.ids))

    def __len__(self) -> int:
        return self.stop - self.start


def check_length(seq_len: int, context_length: int | None) -> None:
    if context_length is not None and seq_len > context_length:
        raise SettingsError(
            f"--seq-len {seq_len} is longer than the model's context of {context_length}. Give that or less."
        )


class Windows(Rows):
    """Row i holds tokens iT to iT + T: its last target is the next row's first input. The tail is unused."""

    def __init__(self, span: Span, seq_len: int, *, isolate: bool = False, self_contained: bool = False) -> None:
        """`isolate` confines attention to documents, and a document's last token then predicts nothing.

        With `self_contained` it does predict the next one's first, and it is a row's last token that predicts nothing.
        """
        self.span = span
        self.seq_len = seq_len
        self.isolate = isolate
        self.self_contained = self_contained
        self.overlap = 0 if self_contained else 1
        """Tokens that a row shares with the next."""

    def __len__(self) -> int:
        return max(0, len(self.span) - self.overlap) // self.seq_len

    def bounds(self, index: int) -> tuple[int, int]:
        start = self.span.start + index * self.seq_len
        return start, start + self.seq_len + self.overlap

    def origin(self, index: int) -> dict[str, Any]:
        start, stop = self.bounds(index)
        return {"file": self.span.tokens.place, "start": start, "stop": stop}

    def stretches(self) -> list[Stretch]:
        return [Stretch(self.span.tokens.content[:16], len(self), self.span.start, self.seq_len)]

    def take(self, indices: np.ndarray) -> Batch:
        tokens = self.span.tokens
        ids = np.zeros((len(indices), self.seq_len + 1), dtype=np.int64)  # [B, T + 1]
        begins_document = np.zeros(ids.shape, dtype=bool)
        is_target = np.ones(ids.shape, dtype=bool)
        lengths = np.empty((len(indices), 1), dtype=np.int64)
        for row, index in enumerate(indices.tolist()):
            start, stop = self.bounds(index)
            ids[row, : stop - start] = tokens.ids[start:stop]
            lengths[row] = stop - start
            if "trained" in tokens.columns:
                is_target[row, : stop - start] = tokens.columns["trained"][start:stop]
            if self.isolate:
                begins_document[row, tokens.ends_within(start, stop - 1) - start] = True

        slots = np.arange(self.seq_len)
        real = slots < lengths
        trained = (slots < lengths - 1) & is_target[:, 1:]
        if not self.self_contained:
            trained &= ~begins_document[:, 1:]
        begins_document = begins_document[:, :-1]
        document_starts = np.maximum.accumulate(np.where(begins_document, slots, 0), axis=1)
        return Batch(
            tokens=torch.from_numpy(ids[:, :-1].copy()),
            targets=torch.from_numpy(ids[:, 1:].copy()),
            weights=torch.from_numpy(trained).float(),
            documents=torch.from_numpy(np.where(real, begins_document.cumsum(1), PADDING)),
            positions=torch.from_numpy(np.where(real, slots - document_starts, 0)),
        )


class EvalWindows(Windows):
    """For evaluation: every target once, the tail too. An isolated document is cut only if it is longer than a row."""

    def __init__(self, span: Span, seq_len: int, *, isolate: bool = False) -> None:
        super().__init__(span, seq_len, isolate=isolate)
        self.rows = []
        start = span.start
        while start < span.stop - 1:
            stop = min(start + seq_len + 1, span.stop)
            next_start = stop - 1
            if isolate and stop < span.stop:
                ends = span.tokens.ends_within(start, stop)
                if len(ends):
                    stop = int(ends[-1])
                    next_start = stop
            self.rows.append((start, stop))
            start = next_start

    def __len__(self) -> int:
        return len(self.rows)

    def bounds(self, index: int) -> tuple[int, int]:
        return self.rows[index]


def eval_windows(spans: Sequence[Span], seq_len: int, isolate: bool) -> Rows:
    rows = ConcatRows([EvalWindows(span, seq_len, isolate=isolate) for span in spans])
    if not len(rows):
        raise InputError(f"{spans[0].tokens.place}: too little text to evaluate on. It needs at least two tokens.")
    return rows


def hold_out(tokens: Tokens, share: float, byte_lengths: np.ndarray | None) -> tuple[Span, Span]:
    """Cut off the end. It is measured in bytes, so that runs with different tokenizers are scored on the same text."""
    count = len(tokens.ids)

    def sizes_before(stop: int) -> np.ndarray:
        """Of the tokens before `stop`, from the last backwards."""
        ids = tokens.ids[max(0, stop - MAX_HELD_OUT) : stop][::-1]
        if byte_lengths is None or tokens.largest[0] >= len(byte_lengths):
            return np.ones(len(ids), np.int64)
        return byte_lengths[ids]

    total = 0
    for stop in range(count, 0, -MAX_HELD_OUT):  # a piece at a time, and no further than can matter
        total += int(sizes_before(stop).sum())
        if share * total >= MAX_HELD_OUT:
            break
    wanted_size = min(share * total, MAX_HELD_OUT)
    held_out_tokens = max(2, int(np.searchsorted(sizes_before(count).cumsum(), wanted_size)))
    cut = max(0, count - held_out_tokens)
    return Span(tokens, 0, cut), Span(tokens, cut, count)


class RandomRows(Rows):
    """Distinct seeded rows of one document each, which stand in for data in a plan or a benchmark."""

    def __init__(self, vocab_size: int, seq_len: int, classes: int = 0) -> None:
        """With `classes`, a row's target is a label and not its next tokens."""
        self.vocab_size = vocab_size
        self.seq_len = seq_len
        self.classes = classes

    def __len__(self) -> int:
        return 2**20

    def take(self, indices: np.ndarray) -> Batch:
        rows = [numpy_generator(0, "row", n).integers(self.vocab_size, size=self.seq_len) for n in indices.tolist()]
        if not self.classes:
            return Batch.of_documents(rows)  # type: ignore[arg-type]
        documents = Extents.of(rows).with_labels(indices % self.classes)
        return DocumentRows(documents, self.seq_len).take(np.arange(len(rows)))
