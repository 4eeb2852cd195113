"""Finding the held-out documents of running text where they occur again, and reading the text without them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from treadle.data.tokens.store import Tokens
from treadle.data.windows import Span
from treadle.storage.cache import cached_array
from treadle.storage.fingerprints import digest

SCAN_TOKENS = 2**22


@dataclass(frozen=True)
class HeldOutText:
    """Each span reaches to the end of its tokens, and may begin within a document."""

    spans: Sequence[Span]

    def removed_from(self, span: Span) -> Span:
        """The span, which starts at 0, without the copies. If only a document's end is held out, a copy loses that."""
        tokens = span.tokens
        key = digest(tokens.key, tokens.eos_id, self._key)
        gaps = cached_array("repeats", key, len(tokens.ids), lambda: self._find_in(tokens))  # [N, 2] start and stop
        stop = span.stop
        gaps = gaps[gaps[:, 0] < stop]
        if len(gaps) and gaps[-1, 1] >= stop:
            stop = int(gaps[-1, 0])
            gaps = gaps[:-1]
        if not len(gaps):
            return Span(tokens, 0, stop)
        removed = int(np.diff(gaps).sum())
        return Span(_without(tokens, gaps, key), 0, stop - removed)

    @cached_property
    def _key(self) -> str:
        return digest([(span.tokens.key, span.tokens.eos_id, span.start) for span in self.spans])

    @cached_property
    def _documents(self) -> tuple[np.ndarray, dict[bytes, int]]:
        """The checksums of the held-out documents, and by each one's hash, where its held-out part begins."""
        checksums = []
        offsets: dict[bytes, int] = {}
        for span in self.spans:
            for starts, stops, sums in _checksums(span.tokens):
                inside = stops > span.start
                checksums.append(sums[inside])
                for start, stop in zip(starts[inside].tolist(), stops[inside].tolist(), strict=True):
                    content = _hash(span.tokens, start, stop)
                    offset = max(0, span.start - start)
                    offsets[content] = min(offset, offsets.get(content, offset))
        return np.sort(np.concatenate(checksums)), offsets

    def _find_in(self, tokens: Tokens) -> np.ndarray:
        """[N, 2] start and stop of the copies. Neighbouring ones are merged."""
        checksums, offsets = self._documents
        gaps: list[list[int]] = []
        for starts, stops, sums in _checksums(tokens):
            suspects = _is_among(sums, checksums) & (stops > starts)  # only these few need a proper hash
            for start, stop in zip(starts[suspects].tolist(), stops[suspects].tolist(), strict=True):
                offset = offsets.get(_hash(tokens, start, stop))
                if offset is None:
                    continue
                if gaps and gaps[-1][1] == start + offset:
                    gaps[-1][1] = stop
                else:
                    gaps.append([start + offset, stop])
        return np.array(gaps, np.int64).reshape(-1, 2)


def _is_among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """`np.isin` would sort the second array anew for each source."""
    return np.searchsorted(ascending, values, side="right") > np.searchsorted(ascending, values)


def _checksums(tokens: Tokens) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For some documents at a time: where they start and stop, and a checksum of each one's length and ids."""
    count = len(tokens.ids)
    last_stop = 0
    sum_at_last_stop = 0
    sum_before = 0
    for first in range(0, count, SCAN_TOKENS):
        last = min(first + SCAN_TOKENS, count)
        running = sum_before + np.cumsum(tokens.ids[first:last], dtype=np.int64)
        sum_before = running[-1]
        stops = tokens.ends_within(first, last)
        if last == count:
            stops = np.union1d(stops, [count])
        if not len(stops):
            continue
        starts = np.append(last_stop, stops[:-1])
        sums_at_stops = running[stops - first - 1]
        sums = np.diff(sums_at_stops, prepend=sum_at_last_stop)
        yield starts, stops, (sums << 20) + (stops - starts)
        last_stop = stops[-1]
        sum_at_last_stop = sums_at_stops[-1]


def _hash(tokens: Tokens, start: int, stop: int) -> bytes:
    content = hashlib.sha256()
    for first in range(start, stop, SCAN_TOKENS):
        content.update(tokens.ids[first : min(first + SCAN_TOKENS, stop)].astype("<u4").tobytes())
    return content.digest()


def cut_to(span: Span) -> Span:
    """The same span, of tokens that stop where it does."""
    tokens = span.tokens
    if span.stop == len(tokens.ids):
        return span
    rest = np.array([[span.stop, len(tokens.ids)]])
    return replace(span, tokens=_without(tokens, rest, digest(tokens.key, span.stop)))


def _without(tokens: Tokens, gaps: np.ndarray, key: str) -> Tokens:
    """A view of the tokens that skips the `gaps`, [N, 2] start and stop."""
    ids = _ArrayWithout(tokens.ids, gaps)
    ends = None if tokens.ends is None else _MovedEnds(tokens.ends, ids)
    columns: dict[str, Any] = {}
    for name, values in tokens.columns.items():
        if len(values) == len(tokens.ids):  # those with a value for each document would no longer line up
            columns[name] = _ArrayWithout(values, gaps)
    return replace(tokens, ids=ids, ends=ends, columns=columns, key=key)


class _ArrayWithout:
    """An array with some stretches skipped, and nothing copied."""

    def __init__(self, array: Any, gaps: np.ndarray) -> None:
        self.array = array
        self.starts = np.append(0, gaps[:, 1])  # of the stretches that are kept
        self.lengths = np.append(gaps[:, 0], len(array)) - self.starts
        self.new_starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return int(self.new_starts[-1] + self.lengths[-1])

    def new_places(self, places: np.ndarray) -> np.ndarray:
        """From places in the whole array to places in this one."""
        stretches = np.searchsorted(self.starts, places, side="right") - 1
        return self.new_starts[stretches] + np.minimum(places - self.starts[stretches], self.lengths[stretches])

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        stretch = np.searchsorted(self.new_starts, start, side="right") - 1
        pieces = [self.array[0:0]]
        while start < stop:
            within = start - self.new_starts[stretch]
            count = min(stop - start, self.lengths[stretch] - within)
            first = self.starts[stretch] + within
            pieces.append(self.array[first : first + count])
            start += count
            stretch += 1
        return np.concatenate(pieces)


class _MovedEnds:
    """Where documents end once some are skipped. One that is skipped whole ends where the one before it does."""

    def __init__(self, ends: Any, ids: _ArrayWithout) -> None:
        self.ends = ends
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, span: slice) -> np.ndarray:
        return self.ids.new_places(self.ends[span])
