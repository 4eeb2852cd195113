"""Keeping held-out documents from being trained on, without a pass over the text: each row is checked as it is read.

A copy keeps its place in the rows, and none of its tokens is a target.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from treadle.data.documents import hash_of_ids
from treadle.data.tokens.store import Tokens
from treadle.data.windows import Span
from treadle.errors import notice
from treadle.storage.cache import cached_array
from treadle.storage.fingerprints import digest

LONGEST_DOCUMENT = 2**18
"""Tokens. A row is read together with the whole of its documents, so there has to be a limit."""
FIRST_MARGIN = 2**12
"""At first, at most so many tokens are read on each side of a row, to find where its documents end."""
CHUNK_TOKENS = 2**20


class HeldOutDocuments:
    """Their hashes. Each span reaches to the end of its tokens, and may begin within a document."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self._start_by_content: dict[str, int] = {}
        for span in sorted(spans, key=lambda span: span.start):
            self._start_by_content.setdefault(span.tokens.content, span.start)
        self.key = digest([(span.tokens.key, span.tokens.eos_id, span.start) for span in spans])
        self._hashes = np.empty(0, np.int64)
        self._offsets = np.empty(0, np.int64)
        self._longest: int | None = None
        self._has_told = False

    def masked_in(self, span: Span) -> Span:
        """The span, which starts at 0, with copies masked. A file equal to a held-out one loses the same end."""
        tokens = span.tokens
        stop = min(span.stop, self._start_by_content.get(tokens.content, span.stop))
        if tokens.eos_id is not None and self._load():
            columns = {**tokens.columns, "trained": _IsTrained(tokens, self)}
            tokens = replace(tokens, columns=columns)
        return Span(tokens, 0, stop)

    def copies_in(self, tokens: Tokens, start: int, stop: int) -> np.ndarray:
        """[stop - start] True for a token that is held out. If only a document's end is, so is only its copy's."""
        is_copy = np.zeros(stop - start, bool)
        for first, ids in _documents_over(tokens, start, stop, self._load()):
            content = hash_of_ids(ids)
            index = np.searchsorted(self._hashes, content)
            if index < len(self._hashes) and self._hashes[index] == content:
                held_out_from = first + self._offsets[index]
                is_copy[max(0, held_out_from - start) : first + len(ids) - start] = True
        if not self._has_told and is_copy.any():
            self._has_told = True
            place = f"{tokens.place}, token {start + is_copy.argmax()}"
            notice(f"The data repeats held-out documents, as at {place}. Such copies are masked, and not trained on.")
        return is_copy

    def _load(self) -> int:
        """Loads the hashes on first use, and returns the length of the longest document."""
        if self._longest is None:
            table = cached_array("held-out", self.key, sum(map(len, self.spans)), self._list_documents)
            self._hashes, self._offsets, lengths = table.T.copy()
            self._longest = int(lengths.max(initial=0))
        return self._longest

    def _list_documents(self) -> np.ndarray:
        """[N, 3] sorted: each one's hash, where its held-out part begins, and its length."""
        tables = [np.empty((0, 3), np.int64)]
        for span in self.spans:
            for start in range(span.start, span.stop, CHUNK_TOKENS):
                stop = min(start + CHUNK_TOKENS, span.stop)
                if not span.tokens.is_flat or len(span.tokens.ends_within(start, stop)):
                    documents = _documents_over(span.tokens, start, stop, LONGEST_DOCUMENT)
                    rows = [(hash_of_ids(ids), max(0, span.start - first), len(ids)) for first, ids in documents]
                    tables.append(np.array(rows, np.int64).reshape(-1, 3))
        return np.unique(np.concatenate(tables), axis=0)


class _IsTrained:
    """The column "trained" of some tokens, worked out for each slice."""

    def __init__(self, tokens: Tokens, held_out: HeldOutDocuments) -> None:
        self.tokens = tokens
        self.held_out = held_out

    def __len__(self) -> int:
        return len(self.tokens.ids)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        is_trained = ~self.held_out.copies_in(self.tokens, start, stop)
        if "trained" in self.tokens.columns:
            is_trained &= self.tokens.columns["trained"][span]
        return is_trained


def _documents_over(tokens: Tokens, start: int, stop: int, longest: int) -> Iterator[tuple[int, np.ndarray]]:
    """Where each begins, and its ids, for the documents of at most `longest` tokens that reach into [start, stop)."""
    count = len(tokens.ids)
    margin = min(2 * (stop - start), FIRST_MARGIN, longest)
    while True:
        low = max(0, start - margin)
        high = min(stop + margin, count)
        bounds = tokens.ends_within(low, high).tolist()
        if low == 0:
            bounds.insert(0, 0)
        if high == count:
            bounds.append(count)
        has_both_ends = bool(bounds) and bounds[0] <= start and stop <= bounds[-1]
        if has_both_ends or margin == longest:
            break
        margin = min(8 * margin, longest)

    ids = tokens.ids[low:high]
    for first, last in itertools.pairwise(bounds):
        if first < stop and start < last and 0 < last - first <= longest:
            yield first, ids[first - low : last - low]
