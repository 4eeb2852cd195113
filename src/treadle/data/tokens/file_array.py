"""A one-dimensional array that stays in its file."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from treadle.storage.ranges import RangeFile

SEARCHED_AT_ONCE = 2**12


class FileArray:
    """A slice reads just those values, as a numpy array that cannot be written to. `np.asarray` reads them all."""

    def __init__(self, file: RangeFile, dtype: DTypeLike, offset: int = 0, length: int | None = None) -> None:
        """`offset` is in bytes. By default the array reaches to the end of the file."""
        self.file = file
        self.dtype = np.dtype(dtype)
        self.offset = offset
        self.length = (file.size - offset) // self.dtype.itemsize if length is None else length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int | slice) -> Any:
        places = range(self.length)[index]
        if isinstance(places, int):
            return self._read(places, 1)[0]
        if places.step != 1:
            raise IndexError("only neighbouring values can be read from a file")
        return self._read(places.start, len(places))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype)

    def _read(self, first: int, count: int) -> np.ndarray:
        if not count:
            return np.empty(0, self.dtype)
        start = self.offset + first * self.dtype.itemsize
        return np.frombuffer(self.file.read(start, start + count * self.dtype.itemsize), self.dtype)


def values_within(ascending: Any, low: int, high: int) -> np.ndarray:
    """The distinct values v with low < v <= high, of a sorted array that is only read in slices."""
    first = 0
    stop = len(ascending)
    while stop - first > SEARCHED_AT_ONCE:
        middle = (first + stop) // 2
        if ascending[middle : middle + 1][0] <= low:
            first = middle
        else:
            stop = middle

    found = [np.empty(0, np.int64)]
    for start in range(first, len(ascending), SEARCHED_AT_ONCE):
        values = ascending[start : start + SEARCHED_AT_ONCE]
        begin, end = np.searchsorted(values, [low, high], side="right")
        found.append(values[begin:end])
        if end < len(values):
            break
    return np.unique(np.concatenate(found))
