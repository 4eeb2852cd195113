"""Which rows a step trains on: a pure function of settings, data and seed, so resuming needs only the step."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.batch import Batch
from treadle.data.permutation import Permutation, permutation
from treadle.errors import SettingsError

Order = Callable[[np.ndarray], np.ndarray]
"""From places in the run's endless list of rows to indices into a `Rows`."""


class Stretch(NamedTuple):
    """Neighbouring rows of one content. By these a branch tells what its parent has read, even in other rows."""

    content: str
    """A short hash."""
    rows: int
    start: int = 0
    """Where the first row begins in that content: in running text, a token."""
    width: int = 1
    """From one row's beginning to the next."""

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.width


class Rows:
    """A finite data set whose rows can be read in any order.

    In PyTorch's terms it is a map-style dataset, which gives a whole batch for an array of indices.
    """

    indivisible: bool = False
    """True if one row expands to a batch that must stay together, such as questions that share a context."""
    is_remote: bool = False
    """True if reading a row waits for a network, so that it pays to call `prefetch`."""

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, indices: np.ndarray) -> Batch:
        """These rows, in this order."""
        raise NotImplementedError

    def prefetch(self, indices: np.ndarray) -> None:
        """Start to read these rows, which will soon be taken. It returns at once."""

    def origin(self, index: int) -> dict[str, Any]:
        """Where a row comes from, for `data show --step`."""
        return {"row": index}

    def stretches(self) -> list[Stretch]:
        """By default the rows are known by their number and by a few of them."""
        content = hashlib.sha256(str(len(self)).encode())
        for index in (0, len(self) // 2, len(self) - 1):
            content.update(self.take(np.array([index])).tokens.numpy().tobytes())
        return [Stretch(content.hexdigest()[:16], len(self))]


class Stream:
    """What the loop asks of the data. Steps count from 0."""

    indivisible: bool = False
    """As for `Rows`: then each row is a microbatch."""
    is_remote: bool = False
    """As for `Rows`."""

    def size(self, step: int) -> int:
        """Rows in the step, over all ranks."""
        raise NotImplementedError

    def rows(self, step: int, start: int, stop: int) -> Batch:
        """Rows [start, stop) of the step's global batch."""
        raise NotImplementedError

    def prefetch(self, step: int, start: int, stop: int) -> None:
        """Start to read these rows, if they come over a network. It returns at once."""

    def origins(self, step: int) -> list[dict[str, Any]]:
        """For each row of the step, its source and its place there, as far as they are known."""
        return [{} for _ in range(self.size(step))]

    def describe(self, step: int) -> dict[str, Any]:
        """Figures for the step's line of metrics."""
        return {}

    def announcement(self, step: int) -> str | None:
        """What to tell the user if the data changes at this step, which is then always logged."""
        return None

    def ends_epoch(self, step: int) -> bool:
        return False


class WrappedStream(Stream):
    """Passes everything on to another stream, so that a subclass says only what it changes."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.indivisible = stream.indivisible
        self.is_remote = stream.is_remote

    def size(self, step: int) -> int:
        return self.stream.size(step)

    def rows(self, step: int, start: int, stop: int) -> Batch:
        return self.stream.rows(step, start, stop)

    def prefetch(self, step: int, start: int, stop: int) -> None:
        self.stream.prefetch(step, start, stop)

    def origins(self, step: int) -> list[dict[str, Any]]:
        return self.stream.origins(step)[: self.size(step)]

    def describe(self, step: int) -> dict[str, Any]:
        return self.stream.describe(step)

    def announcement(self, step: int) -> str | None:
        return self.stream.announcement(step)

    def ends_epoch(self, step: int) -> bool:
        return self.stream.ends_epoch(step)


class BatchSizes:
    """The global batch size in rows, which may change on a schedule of (steps done, rows)."""

    def __init__(self, rows: int, schedule: Sequence[tuple[int, int]] = ()) -> None:
        self.starts, self.sizes = zip((0, rows), *schedule, strict=True)
        if any(earlier >= later for earlier, later in itertools.pairwise(self.starts)):
            raise SettingsError(f"batch_schedule has the steps {list(self.starts[1:])}. List them in rising order.")

    def size(self, step: int) -> int:
        return self.sizes[bisect.bisect_right(self.starts, step) - 1]

    def rows_before(self, step: int) -> int:
        """Rows that all earlier steps take."""
        stops = (*self.starts[1:], step)
        rows = 0
        for start, stop, size in zip(self.starts, stops, self.sizes, strict=True):
            if start < step:
                rows += size * (min(stop, step) - start)
        return rows

    def steps_for(self, rows: float) -> int:
        """The fewest steps that take this many rows."""
        return bisect.bisect_left(range(math.ceil(rows) + 1), rows, key=self.rows_before)

    def after(self, earlier: BatchSizes, step: int) -> BatchSizes:
        """The `earlier` sizes for so many steps, and then these."""
        phases = [phase for phase in zip(earlier.starts, earlier.sizes, strict=True) if phase[0] < step]
        if not phases or phases[-1][1] != self.size(step):
            phases.append((step, self.size(step)))
        phases += [phase for phase in zip(self.starts, self.sizes, strict=True) if phase[0] > step]
        return BatchSizes(phases[0][1], phases[1:])


class Epochs:
    """An `Order`: one permutation after another, each fixed by the seed and its number."""

    def __init__(self, count: int, seed: int, shuffle: bool = True, stored: bool = False) -> None:
        """`stored` is as for `permutation`."""
        self.count = count
        self.seed = seed
        self.shuffle = shuffle
        self.stored = stored
        self._permutation = functools.lru_cache(2)(self._draw_permutation)  # a step can straddle two epochs

    def _draw_permutation(self, epoch: int) -> Permutation:
        return permutation(self.count, self.seed, "epoch", epoch, stored=self.stored)

    def __call__(self, places: np.ndarray) -> np.ndarray:
        epochs, indices = np.divmod(places, self.count)
        if not self.shuffle:
            return indices
        for epoch in sorted(set(epochs.tolist())):
            in_epoch = epochs == epoch
            indices[in_epoch] = self._permutation(int(epoch))(indices[in_epoch])
        return indices


class CyclingStream(Stream):
    """Each step takes the next rows of an order, across the ends of epochs too."""

    def __init__(self, data: Rows, sizes: BatchSizes, order: Order) -> None:
        self.data = data
        self.sizes = sizes
        self.order = order
        self.indivisible = data.indivisible
        self.is_remote = data.is_remote
        self._offset = 0

    def begin_at(self, step: int, place: int) -> None:
        """For a branch: this step begins at this place in the order. The earlier steps are then not its parent's."""
        self._offset = place - self.sizes.rows_before(step)

    def first_row(self, step: int) -> int:
        return max(0, self.sizes.rows_before(step) + self._offset)

    def size(self, step: int) -> int:
        return self.sizes.size(step)

    def rows(self, step: int, start: int, stop: int) -> Batch:
        places = self.first_row(step) + np.arange(start, stop)
        return self.data.take(self.order(places))

    def prefetch(self, step: int, start: int, stop: int) -> None:
        places = self.first_row(step) + np.arange(start, stop)
        self.data.prefetch(self.order(places))

    def origins(self, step: int) -> list[dict[str, Any]]:
        places = self.first_row(step) + np.arange(self.size(step))
        return [self.data.origin(index) for index in self.order(places).tolist()]

    def describe(self, step: int) -> dict[str, Any]:
        return {"epoch": round(self.first_row(step + 1) / len(self.data), 4)}

    def announcement(self, step: int) -> str | None:
        if step in self.sizes.starts[1:]:
            return f"The batch now has {self.sizes.size(step)} rows."
        return None

    def steps_for(self, epochs: float) -> int:
        return max(1, self.sizes.steps_for(epochs * len(self.data) - self._offset))


class ByEpoch(CyclingStream):
    """The same, but an epoch's last step takes only what is left."""

    def __init__(self, data: Rows, sizes: BatchSizes, order: Order) -> None:
        super().__init__(data, sizes, order)
        self.begin_at(0, 0)

    def begin_at(self, step: int, place: int) -> None:
        super().begin_at(step, place)
        self._first_step = step
        self._first_place = place

    def first_row(self, step: int) -> int:
        if step < self._first_step:
            return super().first_row(step)
        place = self._first_place
        changes = [start for start in self.sizes.starts if self._first_step < start < step]
        for start, stop in itertools.pairwise([self._first_step, *changes, step]):
            place = self._after(place, stop - start, self.sizes.size(start))
        return place

    def _after(self, place: int, steps: int, size: int) -> int:
        """The place after so many further steps of one batch size."""
        rows = len(self.data)
        steps_left_in_epoch = math.ceil((rows - place % rows) / size)
        if steps < steps_left_in_epoch:
            return place + steps * size
        whole_epochs, further_steps = divmod(steps - steps_left_in_epoch, math.ceil(rows / size))
        return (place // rows + 1 + whole_epochs) * rows + further_steps * size

    def size(self, step: int) -> int:
        left_in_epoch = len(self.data) - self.first_row(step) % len(self.data)
        return min(self.sizes.size(step), left_in_epoch)

    def ends_epoch(self, step: int) -> bool:
        return self.first_row(step + 1) % len(self.data) == 0

    def steps_for(self, epochs: float) -> int:
        """The steps of the whole epochs, and the fraction's share of the next one's, rounded down."""
        whole_steps = self._steps_in(int(epochs))
        next_epoch_steps = self._steps_in(int(epochs) + 1) - whole_steps
        fraction = epochs % 1
        part_steps = math.floor(round(fraction * next_epoch_steps, 6))  # as a float, it may be a hair too low
        return max(1, whole_steps + part_steps)

    def _steps_in(self, epochs: int) -> int:
        rows = epochs * len(self.data)
        return bisect.bisect_left(range(self._first_step + rows + 1), rows, key=self.first_row)


class ConcatRows(Rows):
    """Several data sets, one after another."""

    def __init__(self, parts: Sequence[Rows], sources: Sequence[str] = ()) -> None:
        """`sources` names the parts, if each is one."""
        self.parts = parts
        self.sources = sources
        self.indivisible = any(part.indivisible for part in parts)
        self.is_remote = any(part.is_remote for part in parts)
        self.starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, indices: np.ndarray) -> Batch:
        if len(self.parts) == 1:
            return self.parts[0].take(indices)
        if self.is_remote:  # or each part would wait for the one before
            self.prefetch(indices)
        owners = self._owners(indices)
        if (owners == owners[0]).all():
            return self.parts[owners[0]].take(indices - self.starts[owners[0]])
        batches = []
        for part in np.unique(owners):
            batches.append(self.parts[part].take(indices[owners == part] - self.starts[part]))
        # The rows are now sorted by part. The inverse of that sorting puts them back in the order asked for.
        by_part = np.argsort(owners, kind="stable")
        return Batch.stack(batches)[np.argsort(by_part)]

    def prefetch(self, indices: np.ndarray) -> None:
        owners = self._owners(indices)
        for part in np.unique(owners):
            self.parts[part].prefetch(indices[owners == part] - self.starts[part])

    def _owners(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, indices, side="right") - 1

    def origin(self, index: int) -> dict[str, Any]:
        part = int(np.searchsorted(self.starts, index, side="right")) - 1
        origin = self.parts[part].origin(index - int(self.starts[part]))
        if self.sources:
            return {"source": self.sources[part], **origin}
        return origin

    def stretches(self) -> list[Stretch]:
        return [stretch for part in self.parts if len(part) for stretch in part.stretches()]


class SubsampledRows(Rows):
    """At most `limit` rows, evenly spaced: a sample that depends on the data alone."""

    def __init__(self, data: Rows, limit: int | None) -> None:
        self.data = data
        self.count = min(len(data), limit) if limit else len(data)
        self.indivisible = data.indivisible

    def __len__(self) -> int:
        return self.count

    def take(self, indices: np.ndarray) -> Batch:
        return self.data.take(indices * len(self.data) // self.count)
