"""Documents as places in an array of ids. Choosing, shuffling or cutting them never moves the ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.seeds import numpy_generator
from treadle.storage.fingerprints import as_number

NO_LABEL = -1
_ARRAY_SPAN = 2**44
"""More than the length of any array of ids."""


@dataclass(frozen=True)
class Extents:
    """Document n is ids[starts[n] : starts[n] + lengths[n]]."""

    ids: Any
    """Slices to numpy arrays."""
    starts: np.ndarray
    lengths: np.ndarray
    trained: Any = None
    """Beside `ids`: True for a token that is a target. Without it, every token is."""
    labels: np.ndarray | None = None
    """A class for each document, or NO_LABEL."""
    is_piece: np.ndarray | None = None
    """For each document, whether `cut` made it from a longer one."""
    keys: np.ndarray | None = None
    """A hash of each document's content, if that is known without reading the ids."""

    @staticmethod
    def between(ids: Any, bounds: np.ndarray) -> Extents:
        """Each document begins at one bound and stops at the next."""
        return Extents(ids, bounds[:-1], np.diff(bounds))

    @staticmethod
    def of(documents: Sequence[Any]) -> Extents:
        """From the ids of each."""
        bounds = np.cumsum([0, *map(len, documents)])
        return Extents.between(np.concatenate(documents), bounds)

    @staticmethod
    def join(parts: Sequence[Extents]) -> Extents:
        """One part after another. Either all have `trained`, or none."""
        ids = _JoinedArrays()
        trained = _JoinedArrays()
        starts = []
        for part in parts:
            starts.append(part.starts + ids.append(part.ids))
            trained.append(part.trained)
        keys = None
        if any(part.keys is not None for part in parts):
            keys = np.concatenate([part.content_keys() for part in parts])
        return Extents(
            ids,
            np.concatenate(starts),
            np.concatenate([part.lengths for part in parts]),
            trained=None if parts[0].trained is None else trained,
            labels=np.concatenate([part.label_numbers() for part in parts]),
            is_piece=np.concatenate([part.pieces() for part in parts]),
            keys=keys,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, chosen: Any) -> Extents:
        return replace(
            self,
            starts=self.starts[chosen],
            lengths=self.lengths[chosen],
            labels=None if self.labels is None else self.labels[chosen],
            is_piece=None if self.is_piece is None else self.is_piece[chosen],
            keys=None if self.keys is None else self.keys[chosen],
        )

    def label_numbers(self) -> np.ndarray:
        """`labels`, or NO_LABEL for each if there are none."""
        return np.full(len(self), NO_LABEL) if self.labels is None else self.labels

    def pieces(self) -> np.ndarray:
        """`is_piece`, or False for each if nothing was cut."""
        return np.zeros(len(self), bool) if self.is_piece is None else self.is_piece

    def content_keys(self) -> np.ndarray:
        """`keys`, or else a hash of each document's ids."""
        if self.keys is not None:
            return self.keys
        keys = np.empty(len(self), np.int64)
        for number, (start, length) in enumerate(zip(self.starts.tolist(), self.lengths.tolist(), strict=True)):
            keys[number] = hash_of_ids(self.ids[start : start + length])
        return keys

    def distinct(self) -> Extents:
        """The first copy of each document."""
        _, firsts = np.unique(self.content_keys(), return_index=True)
        return self[np.sort(firsts)]

    def with_labels(self, labels: Any) -> Extents:
        return replace(self, labels=np.asarray(labels, np.int64))

    def shuffled(self, seed: int) -> Extents:
        return self[numpy_generator(seed, "documents").permutation(len(self))]

    def cut(self, limit: int) -> Extents:
        """A longer document becomes the fewest pieces that fit: of even size, the longer ones first."""
        counts = -(-self.lengths // limit)  # rounded up
        owners = np.arange(len(self)).repeat(counts)  # for each piece, its document
        repeated = self[owners]
        first_pieces = counts.cumsum() - counts
        number = np.arange(len(owners)) - first_pieces[owners]  # within its document
        size, longer = np.divmod(repeated.lengths, counts[owners])
        return replace(
            repeated,
            starts=repeated.starts + number * size + np.minimum(number, longer),
            lengths=np.where(number < longer, size + 1, size),
            is_piece=repeated.pieces() | (counts[owners] > 1),
            keys=None if repeated.keys is None else repeated.keys ^ number,
        )


class _JoinedArrays:
    """Several arrays as one, without a copy: each begins at its own multiple of _ARRAY_SPAN."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []

    def append(self, array: Any) -> int:
        """Returns where it begins."""
        offset = len(self.arrays) * _ARRAY_SPAN
        if isinstance(array, _JoinedArrays):
            self.arrays.extend(array.arrays)
        else:
            self.arrays.append(array)
        return offset

    def __getitem__(self, span: slice) -> np.ndarray:
        number, start = divmod(span.start, _ARRAY_SPAN)
        return self.arrays[number][start : start + span.stop - span.start]


def hash_of_ids(ids: np.ndarray) -> int:
    """The same for equal ids, whatever type they are stored in."""
    return as_number(ids.astype("<u4").tobytes())


def evenly_spaced(count: int, share: float) -> np.ndarray:
    """[count] True at evenly spaced places, for this share of them."""
    chosen_so_far = np.floor(np.arange(count + 1) * share + 0.5)
    return np.diff(chosen_so_far) > 0
