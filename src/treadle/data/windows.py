"""Rows cut from a long array of tokens."""

from dataclasses import dataclass

import numpy as np
import torch

from treadle.batch import PADDING, Batch
from treadle.data.stream import Rows
from treadle.data.tokens.store import Tokens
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


class Windows(Rows):
    """Row i holds tokens iT to iT + T: its last target is the next row's first input. The tail is unused."""

    def __init__(self, span: Span, seq_len: int, *, isolate: bool = False, self_contained: bool = False) -> None:
        """`isolate` confines attention to documents, and a document's last token then predicts nothing.

        With `self_contained` it does predict the next one's first, and it is a row's last token that predicts nothing.
        """
        self.span, self.seq_len, self.isolate, self.self_contained = span, seq_len, isolate, self_contained

    def __len__(self) -> int:
        return max(0, len(self.span) - (not self.self_contained)) // self.seq_len

    def bounds(self, index: int) -> tuple[int, int]:
        start = self.span.start + index * self.seq_len
        return start, start + self.seq_len + (not self.self_contained)

    def take(self, indices: np.ndarray) -> Batch:
        width, tokens = self.seq_len, self.span.tokens
        ids = np.zeros((len(indices), width + 1), dtype=np.int64)
        begins = np.zeros(ids.shape, dtype=bool)
        lengths = np.empty((len(indices), 1), dtype=np.int64)
        for row, index in enumerate(indices.tolist()):
            start, stop = self.bounds(index)
            ids[row, : stop - start], lengths[row] = tokens.ids[start:stop], stop - start
            if self.isolate:
                begins[row, tokens.ends_within(start, stop - 1) - start] = True
        slots = np.arange(width)
        trained = (slots < lengths - 1) & (self.self_contained | ~begins[:, 1:])
        real, begins = slots < lengths, begins[:, :-1]
        return Batch(
            tokens=torch.from_numpy(ids[:, :-1].copy()),
            targets=torch.from_numpy(ids[:, 1:].copy()),
            weights=torch.from_numpy(trained).float(),
            documents=torch.from_numpy(np.where(real, begins.cumsum(1), PADDING)),
            positions=torch.from_numpy((slots - np.maximum.accumulate(slots * begins, axis=1)) * real),
        )


class EvalWindows(Windows):
    """For evaluation: every target once, the tail too. An isolated document is cut only if it is longer than a row."""

    def __init__(self, span: Span, seq_len: int, *, isolate: bool = False) -> None:
        super().__init__(span, seq_len, isolate=isolate)
        self.rows, start = [], span.start
        while start < span.stop - 1:
            stop = min(start + seq_len + 1, span.stop)
            ends = span.tokens.ends_within(start, stop) if isolate and stop < span.stop else np.empty(0)
            self.rows.append((start, int(ends[-1]) if len(ends) else stop))
            start = int(ends[-1]) if len(ends) else stop - 1

    def __len__(self) -> int:
        return len(self.rows)

    def bounds(self, index: int) -> tuple[int, int]:
        return self.rows[index]


def hold_out(tokens: Tokens, share: float, byte_lengths: np.ndarray | None) -> tuple[Span, Span]:
    """Cut off the end. It is measured in bytes, so that runs with different tokenizers are scored on the same text."""
    count = len(tokens.ids)

    def sizes_before(stop: int) -> np.ndarray:
        ids = tokens.ids[max(0, stop - MAX_HELD_OUT) : stop][::-1]
        known = byte_lengths is not None and tokens.largest[0] < len(byte_lengths)
        return byte_lengths[ids] if byte_lengths is not None and known else np.ones(len(ids), np.int64)

    total = 0
    for stop in range(count, 0, -MAX_HELD_OUT):  # a piece at a time, and no further than can matter
        total += int(sizes_before(stop).sum())
        if share * total >= MAX_HELD_OUT:
            break
    held = max(2, int(np.searchsorted(sizes_before(count).cumsum(), min(share * total, MAX_HELD_OUT))))
    cut = max(0, count - held)
    return Span(tokens, 0, cut), Span(tokens, cut, count)


class RandomRows(Rows):
    """Distinct seeded rows that stand in for data in a plan or a benchmark."""

    def __init__(self, vocab_size: int, seq_len: int) -> None:
        self.vocab_size, self.seq_len = vocab_size, seq_len

    def __len__(self) -> int:
        return 2**20

    def take(self, indices: np.ndarray) -> Batch:
        rows = [numpy_generator(0, "row", n).integers(self.vocab_size, size=self.seq_len) for n in indices.tolist()]
        return Batch.of_documents(rows)  # type: ignore[arg-type]
