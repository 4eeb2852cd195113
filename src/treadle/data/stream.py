"""Which rows a step trains on: a pure function of settings, data and seed, so resuming needs only the step."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.batch import Batch
from treadle.errors import SettingsError
from treadle.seeds import numpy_generator

Order = Callable[[np.ndarray], np.ndarray]
"""From places in the run's endless list of rows to indices into a `Rows`."""


class Rows:
    """A finite data set whose rows can be read in any order."""

    indivisible: bool = False
    """True if one row expands to a batch that must stay together, such as questions that share a context."""

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, indices: np.ndarray) -> Batch:
        raise NotImplementedError


class Stream:
    """What the loop asks of the data. Steps count from 0."""

    indivisible: bool = False
    """As for `Rows`: then each row is a microbatch."""

    def size(self, step: int) -> int:
        """Rows in the step, over all ranks."""
        raise NotImplementedError

    def rows(self, step: int, start: int, stop: int) -> Batch:
        raise NotImplementedError

    def describe(self, step: int) -> dict[str, Any]:
        """Figures for the step's line of metrics."""
        return {}

    def announcement(self, step: int) -> str | None:
        """What to tell the user if the data changes at this step, which is then always logged."""
        return None

    def ends_epoch(self, step: int) -> bool:
        return False


class BatchSizes:
    """Rows a step, which may change on a schedule of (steps done, rows)."""

    def __init__(self, rows: int, schedule: Sequence[tuple[int, int]] = ()) -> None:
        self.starts, self.sizes = zip((0, rows), *schedule, strict=True)
        if any(a >= b for a, b in itertools.pairwise(self.starts)):
            raise SettingsError(f"batch_schedule has the steps {list(self.starts[1:])}. List them in rising order.")

    def size(self, step: int) -> int:
        return self.sizes[bisect.bisect_right(self.starts, step) - 1]

    def rows_before(self, step: int) -> int:
        stops = (*self.starts[1:], step)
        return sum(n * max(0, min(b, step) - a) for a, b, n in zip(self.starts, stops, self.sizes, strict=True))

    def steps_for(self, rows: float) -> int:
        """The fewest steps that take this many rows."""
        return bisect.bisect_left(range(math.ceil(rows) + 1), rows, key=self.rows_before)


class Epochs:
    """An `Order`: one permutation after another, each fixed by the seed and its number."""

    def __init__(self, count: int, seed: int, shuffle: bool = True) -> None:
        self.count, self.shuffle = count, shuffle
        self._permutation = functools.lru_cache(2)(lambda n: numpy_generator(seed, "epoch", n).permutation(count))

    def __call__(self, places: np.ndarray) -> np.ndarray:
        epochs, indices = np.divmod(places, self.count)
        for epoch in sorted(set(epochs.tolist())) if self.shuffle else ():
            indices[epochs == epoch] = self._permutation(int(epoch))[indices[epochs == epoch]]
        return indices


class CyclingStream(Stream):
    """Each step takes the next rows of an order, across the ends of epochs too."""

    def __init__(self, data: Rows, sizes: BatchSizes, order: Order) -> None:
        self.data, self.sizes, self.order = data, sizes, order
        self.indivisible = data.indivisible

    def first_row(self, step: int) -> int:
        return self.sizes.rows_before(step)

    def size(self, step: int) -> int:
        return self.first_row(step + 1) - self.first_row(step)

    def rows(self, step: int, start: int, stop: int) -> Batch:
        return self.data.take(self.order(self.first_row(step) + np.arange(start, stop)))

    def describe(self, step: int) -> dict[str, Any]:
        return {"epoch": round(self.first_row(step + 1) / len(self.data), 4)}

    def announcement(self, step: int) -> str | None:
        return f"The batch now has {self.sizes.size(step)} rows." if step in self.sizes.starts[1:] else None

    def steps_for(self, epochs: float) -> int:
        return max(1, self.sizes.steps_for(epochs * len(self.data)))


class ByEpoch(CyclingStream):
    """The same, but an epoch's last step takes only what is left."""

    def __init__(self, data: Rows, sizes: BatchSizes, order: Order) -> None:
        super().__init__(data, sizes, order)
        self._first_rows = [0]

    def first_row(self, step: int) -> int:
        rows, count = self._first_rows, len(self.data)
        while len(rows) <= step:
            rows.append(rows[-1] + min(self.sizes.size(len(rows) - 1), count - rows[-1] % count))
        return rows[step]

    def ends_epoch(self, step: int) -> bool:
        return self.first_row(step + 1) % len(self.data) == 0

    def steps_for(self, epochs: float) -> int:
        def steps_in(whole: int) -> int:
            return next(step for step in itertools.count() if self.first_row(step) >= whole * len(self.data))

        before, after = steps_in(int(epochs)), steps_in(int(epochs) + 1)
        return max(1, before + math.floor(round(epochs % 1 * (after - before), 6)))


class ConcatRows(Rows):
    """Several data sets, one after another."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts, self.indivisible = parts, any(part.indivisible for part in parts)
        self.starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, indices: np.ndarray) -> Batch:
        if len(self.parts) == 1:
            return self.parts[0].take(indices)
        owners = np.searchsorted(self.starts, indices, side="right") - 1
        if (owners == owners[0]).all():
            return self.parts[owners[0]].take(indices - self.starts[owners[0]])
        batches = [self.parts[n].take(indices[owners == n] - self.starts[n]) for n in np.unique(owners)]
        return Batch.stack(batches)[np.argsort(np.argsort(owners, kind="stable"))]


class SubsampledRows(Rows):
    """At most `limit` rows, evenly spaced: a sample that depends on the data alone."""

    def __init__(self, data: Rows, limit: int | None) -> None:
        self.data, self.count, self.indivisible = data, min(len(data), limit or len(data)), data.indivisible

    def __len__(self) -> int:
        return self.count

    def take(self, indices: np.ndarray) -> Batch:
        return self.data.take(indices * len(self.data) // self.count)
