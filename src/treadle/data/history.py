"""What the runs before a branch have read, so that it goes on where they were.

Rows that are still the same, in the same order, go on at their place. Otherwise the current epoch is finished with
those rows that overlap nothing that it has read.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.data.stream import Order, Rows, Stretch
from treadle.data.tokens.file_array import FileArray
from treadle.storage.cache import cached
from treadle.storage.fingerprints import digest
from treadle.storage.ranges import LocalFile

CHUNK_ROWS = 2**18

Read = dict[str, list[tuple[Stretch, np.ndarray]]]
"""By content: its stretches, each with a flag for every row that has been read."""


class Track(NamedTuple):
    """An endless walk over some rows: all the data of a plain run, or one source of a mixture."""

    stretches: tuple[Stretch, ...]
    order: Order
    period: int
    """The rows in one epoch."""
    shuffling: tuple[object, ...]
    """All else that decides the order."""
    place: int = 0
    """The rows taken so far."""


class StoredRows(Rows):
    """Stands for the rows of an earlier run. Its order can be worked out without its data."""

    def __init__(self, stretches: Sequence[Stretch]) -> None:
        self._stretches = list(stretches)

    def __len__(self) -> int:
        return sum(stretch.rows for stretch in self._stretches)

    def stretches(self) -> list[Stretch]:
        return self._stretches


class UnreadFirst:
    """An `Order` whose epoch up to the place `end` has the `unread` rows last. They are read in slices."""

    def __init__(self, order: Order, unread: Any, end: int) -> None:
        self.order = order
        self.unread = unread
        self.end = end

    def __call__(self, places: np.ndarray) -> np.ndarray:
        indices = np.empty_like(places)
        in_epoch = (self.end - len(self.unread) <= places) & (places < self.end)
        if in_epoch.any():
            numbers = places[in_epoch] - (self.end - len(self.unread))
            first = numbers.min()
            indices[in_epoch] = self.unread[first : numbers.max() + 1][numbers - first]
        indices[~in_epoch] = self.order(places[~in_epoch])
        return indices


@dataclass
class History:
    step: int = 0
    """The steps that the earlier runs took."""
    key: str = ""
    """A hash of all that decides what they read."""
    tracks: dict[str, list[Track]] = field(default_factory=dict)
    """By content, those of the last run that read it. A source that was left out for a while so keeps its place."""
    notes: list[str] = field(default_factory=list)
    """What `go_on` has to tell the user."""

    def followed_by(self, tracks: Sequence[Track], step: int, key: str) -> "History":
        """After one more run, which ended at `step` with these tracks."""
        newer: dict[str, list[Track]] = {}
        for track in tracks:
            for content in {stretch.content for stretch in track.stretches}:
                newer.setdefault(content, []).append(track)
        return History(step, key, self.tracks | newer)

    def go_on(self, name: str, track: Track) -> Track:
        """The track, with the order and the place at which the branch takes it up."""
        by_content = {stretch.content: self.tracks.get(stretch.content, []) for stretch in track.stretches}
        earlier = {}  # by identity, as one track may hold several contents
        for old_tracks in by_content.values():
            for old in old_tracks:
                earlier[id(old)] = old
        if not earlier:
            self.notes.append(f"The sequences of {name} are new, so they are read from their beginning.")
            return track
        for old in earlier.values():
            is_alike = (old.stretches, old.period, old.shuffling) == (track.stretches, track.period, track.shuffling)
            if is_alike and all(_is_among(old, old_tracks) for old_tracks in by_content.values()):
                return old

        def find_unread() -> Iterator[np.ndarray]:
            read: Read = {}
            for old in earlier.values():
                for stretch, is_read in _by_stretch(old, _read_rows(old)):
                    if _is_among(old, by_content.get(stretch.content, [])):
                        read.setdefault(stretch.content, []).append((stretch, is_read))
            return _unread_rows(track, read)

        unread = self._joined(track, find_unread)
        epochs = min(old.place // old.period for old in earlier.values())
        end = (epochs + 1) * track.period
        self.notes.append(
            f"Of the {track.period:,} sequences of {name}, {len(unread):,} hold nothing that this epoch has read. "
            "The next epoch begins after those."
        )
        return track._replace(order=UnreadFirst(track.order, unread, end), place=end - len(unread))

    def _joined(self, track: Track, find_rows: Callable[[], Iterator[np.ndarray]]) -> Any:
        """The rows as one array. Those of a large track are found once, by one rank, and stay in the cache."""
        if track.period <= CHUNK_ROWS:
            return np.concatenate(list(find_rows()))
        dtype = np.min_scalar_type(sum(stretch.rows for stretch in track.stretches))

        def write(folder: Path) -> None:
            with (folder / "rows.bin").open("wb") as file:
                for rows in find_rows():
                    file.write(rows.astype(dtype).tobytes())

        key = digest(self.key, track.stretches, track.period, track.shuffling)
        return FileArray(LocalFile(cached("unread", key, write) / "rows.bin"), dtype)


def _is_among(track: Track, tracks: Sequence[Track]) -> bool:
    return any(track is other for other in tracks)


def _in_chunks(order: Order, start: int, stop: int) -> Iterator[np.ndarray]:
    for first in range(start, stop, CHUNK_ROWS):
        yield order(np.arange(first, min(first + CHUNK_ROWS, stop)))


def _by_stretch(track: Track, flags: np.ndarray) -> Iterator[tuple[Stretch, np.ndarray]]:
    """Each stretch with a view of its rows' flags."""
    ends = np.cumsum([stretch.rows for stretch in track.stretches])
    return zip(track.stretches, np.split(flags, ends[:-1]), strict=True)


def _read_rows(track: Track) -> np.ndarray:
    """For each row, whether the current epoch has read it."""
    is_read = np.zeros(sum(stretch.rows for stretch in track.stretches), bool)
    epoch_end = (track.place // track.period + 1) * track.period
    # All but what is left, as an earlier run may have begun the epoch in another order.
    for indices in _in_chunks(_whole_order(track.order), 0, track.period):
        is_read[indices] = True
    for indices in _in_chunks(track.order, track.place, epoch_end):
        is_read[indices] = False
    return is_read


def _whole_order(order: Order) -> Order:
    while isinstance(order, UnreadFirst):
        order = order.order
    return order


def _unread_rows(track: Track, read: Read) -> Iterator[np.ndarray]:
    """In the track's own order, the rows that overlap none of those that were read."""
    is_touched = np.zeros(sum(stretch.rows for stretch in track.stretches), bool)
    for stretch, touched in _by_stretch(track, is_touched):
        for old, is_read in read.get(stretch.content, ()):
            if old.start < stretch.stop and stretch.start < old.stop:
                _flag_overlapping(stretch, touched, old, is_read)
    for indices in _in_chunks(track.order, 0, track.period):
        yield indices[~is_touched[indices]]


def _flag_overlapping(new: Stretch, is_touched: np.ndarray, old: Stretch, is_read: np.ndarray) -> None:
    """Sets the flag of each row of `new` that overlaps a row of `old` that was read."""
    chunk_rows = max(1, min(CHUNK_ROWS, CHUNK_ROWS * old.width // new.width))  # so that both are few
    for first in range(0, new.rows, chunk_rows):
        stop = min(first + chunk_rows, new.rows)
        starts = new.start - old.start + new.width * np.arange(first, stop)
        first_old = np.clip(starts // old.width, 0, old.rows)
        stop_old = np.clip(-(-(starts + new.width) // old.width), 0, old.rows)  # rounded up
        lowest = first_old[0]
        read_before = np.append(0, np.cumsum(is_read[lowest : stop_old[-1]]))
        is_touched[first:stop] |= read_before[stop_old - lowest] > read_before[first_old - lowest]
