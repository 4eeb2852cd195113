"""Rows cut from a long array of tokens, and random rows that stand in for them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from treadle.batch import PADDING, Batch
from treadle.data.documents import Extents
from treadle.data.packing import DocumentRows
from treadle.data.stream import ConcatRows, Rows, Stretch
from treadle.data.threads import finish_reading, start_reading
from treadle.data.tokens.store import Tokens
from treadle.errors import InputError, SettingsError
from treadle.seeds import numpy_generator
from treadle.storage.cache import cached_array
from treadle.storage.fingerprints import digest

MAX_HELD_OUT = 2**22
"""Bytes of running text, or else tokens. More would only make evaluation slow."""
SAMPLE_TOKENS = 2**12
CHUNK_TOKENS = 2**20


@dataclass(frozen=True)
class Span:
    """The tokens from `start` up to `stop`."""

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
        self.is_remote = span.tokens.unscanned is not None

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

    def prefetch(self, indices: np.ndarray) -> None:
        if self.is_remote:
            for index in indices.tolist():
                start_reading((self, index), functools.partial(self._read, index))

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray | bool, np.ndarray]:
        """A row's ids, which of them are targets, and the slots at which an isolated document begins."""
        tokens = self.span.tokens
        start, stop = self.bounds(index)
        is_target = True
        if "trained" in tokens.columns:  # first, as it may read a range that holds the ids too
            is_target = tokens.columns["trained"][start:stop]
        ids = tokens.ids[start:stop]
        beginnings = np.empty(0, np.int64)
        if self.isolate:
            beginnings = tokens.ends_within(start, stop - 1) - start
        return ids, is_target, beginnings

    def take(self, indices: np.ndarray) -> Batch:
        self.prefetch(indices)
        ids = np.zeros((len(indices), self.seq_len + 1), dtype=np.int64)  # [B, T + 1]
        begins_document = np.zeros(ids.shape, dtype=bool)
        is_target = np.ones(ids.shape, dtype=bool)
        lengths = np.empty((len(indices), 1), dtype=np.int64)
        for row, index in enumerate(indices.tolist()):
            row_ids, row_targets, beginnings = finish_reading((self, index), functools.partial(self._read, index))
            ids[row, : len(row_ids)] = row_ids
            lengths[row] = len(row_ids)
            is_target[row, : len(row_ids)] = row_targets
            begins_document[row, beginnings] = True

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
        self._isolated_rows: np.ndarray | None = None
        if isolate:
            key = digest(span.tokens.key, span.tokens.eos_id, span.start, span.stop, seq_len)
            self._isolated_rows = cached_array("windows", key, len(span), self._cut_between_documents)

    def _cut_between_documents(self) -> np.ndarray:
        """[rows, 2] start and stop."""
        span = self.span
        rows = []
        start = span.start
        ends = np.empty(0, np.int64)
        known_until = start
        while start < span.stop - 1:
            stop = min(start + self.seq_len + 1, span.stop)
            if stop > known_until:  # many rows at a time, as each read may be a request
                known_until = min(stop + CHUNK_TOKENS, span.stop)
                ends = span.tokens.ends_within(start, known_until)
            next_start = stop - 1
            last = np.searchsorted(ends, stop, side="right") - 1
            if stop < span.stop and last >= 0 and ends[last] > start:
                stop = int(ends[last])
                next_start = stop
            rows.append((start, stop))
            start = next_start
        return np.array(rows, np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        if self._isolated_rows is not None:
            return len(self._isolated_rows)
        return -(-max(0, len(self.span) - 1) // self.seq_len)  # rounded up

    def bounds(self, index: int) -> tuple[int, int]:
        if self._isolated_rows is not None:
            start, stop = self._isolated_rows[index].tolist()
            return start, stop
        start, stop = super().bounds(index)
        return start, min(stop, self.span.stop)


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
        return _sizes(tokens, max(0, stop - MAX_HELD_OUT), stop, byte_lengths)[::-1]

    total = 0
    for stop in range(count, 0, -MAX_HELD_OUT):  # a piece at a time, and no further than can matter
        total += int(sizes_before(stop).sum())
        if share * total >= MAX_HELD_OUT:
            break
    wanted_size = min(share * total, MAX_HELD_OUT)
    held_out_tokens = max(2, int(np.searchsorted(sizes_before(count).cumsum(), wanted_size)))
    cut = max(0, count - held_out_tokens)
    return Span(tokens, 0, cut), Span(tokens, cut, count)


def estimated_end(span: Span, share: float, byte_lengths: np.ndarray | None) -> Span:
    """About what `hold_out` cuts off, but only a few tokens are read for it."""
    sample = _sizes(span.tokens, max(span.start, span.stop - SAMPLE_TOKENS), span.stop, byte_lengths)
    most_tokens = MAX_HELD_OUT / max(1.0, sample.mean())
    held_out_tokens = max(2, int(min(share * len(span), most_tokens)))
    return Span(span.tokens, max(span.start, span.stop - held_out_tokens), span.stop)


def _sizes(tokens: Tokens, start: int, stop: int, byte_lengths: np.ndarray | None) -> np.ndarray:
    """Of each token in bytes, or 1 for each if that is not known."""
    if byte_lengths is None or tokens.largest[0] >= len(byte_lengths):
        return np.ones(stop - start, np.int64)
    return byte_lengths.take(tokens.ids[start:stop], mode="clip")  # a bucket may hold larger ids than were seen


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
