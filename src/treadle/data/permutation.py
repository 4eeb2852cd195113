"""Shuffled orders of any size in constant memory: each place's row is computed when it is asked for."""

import math
from collections.abc import Callable

import numpy as np

from treadle.seeds import numpy_generator

Permutation = Callable[[np.ndarray], np.ndarray]

MOST_STORED = 2**16
"""A permutation of up to this many is drawn whole. It is small, and a Feistel network mixes few numbers badly."""
ROUNDS = 6


def permutation(count: int, seed: int, *names: object, stored: bool = False) -> Permutation:
    """Of the numbers below `count`, fixed by the seed and names. With `stored`, it is drawn whole at any size."""
    generator = numpy_generator(seed, *names)
    if stored or count <= MOST_STORED:
        return generator.permutation(count).take
    return KeyedPermutation(count, generator)


class KeyedPermutation:
    """A Feistel network over a grid that just holds `count` cells (Black and Rogaway 2002).

    A round shifts each line of the grid by a hash of the line's number, and transposes the grid. Both can be undone,
    so no two numbers ever meet.
    """

    def __init__(self, count: int, generator: np.random.Generator) -> None:
        self.count = count
        self.height = math.isqrt(count - 1) + 1
        self.width = -(-count // self.height)  # rounded up
        self.keys = generator.integers(2**64, size=ROUNDS, dtype=np.uint64)

    def __call__(self, places: np.ndarray) -> np.ndarray:
        numbers = self._shuffled(places.astype(np.uint64))
        # A few cells of the grid are spare. A number that lands on one goes round again, until it is back in range.
        while (spare := numbers >= self.count).any():
            numbers[spare] = self._shuffled(numbers[spare])
        return numbers.astype(np.int64)

    def _shuffled(self, cells: np.ndarray) -> np.ndarray:
        height, width = np.uint64(self.height), np.uint64(self.width)
        line, column = np.divmod(cells, width)
        for key in self.keys:
            shift = _mixed(line + key) % width
            line, column = (column + shift) % width, line
            height, width = width, height
        return line * width + column


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: each bit of the result depends on every bit of the value."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
