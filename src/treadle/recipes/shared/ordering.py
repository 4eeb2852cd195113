"""The order in which a run reads its rows. The run records it, so that a branch can work out where to go on.

That record is a list of legs. A leg has what decided the order of one run: each ancestor's first, and last its own.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.data.history import History, StoredRows, Track
from treadle.data.mixture import Mixture
from treadle.data.stream import BatchSizes, ByEpoch, ConcatRows, CyclingStream, Epochs, Rows, Stretch
from treadle.errors import notice
from treadle.settings.fork import Fork
from treadle.settings.mixture import MixtureSettings
from treadle.settings.run import Settings, ShapedSettings, shaped
from treadle.settings.values import changed, flatten
from treadle.storage.fingerprints import digest

LEGS = "order"
"""The key of the legs among a job's facts."""
_ORDER_KEYS = ("seed", "data_seed", "order_version", "seq_len", "batch_rows", "batch_schedule", "mixture")
"""The settings and sections that decide the order. A leg stores them."""

Leg = dict[str, Any]


@dataclass
class Past:
    """What the runs before a fork have read, worked out from their legs."""

    legs: list[Leg] = field(default_factory=list)
    history: History = field(default_factory=History)
    sizes: BatchSizes | None = None
    tokens: int = 0
    """The slots of all their rows, padding included."""

    @staticmethod
    def of(fork: Fork | None) -> "Past":
        past = Past()
        if fork is not None and fork.legs:
            ends = [leg["first_step"] for leg in fork.legs[1:]] + [fork.step]
            for leg, end in zip(fork.legs, ends, strict=True):
                past = past._followed_by(leg, end)
        return past

    def _followed_by(self, leg: Leg, end: int) -> "Past":
        settings = shaped(changed(Settings(), leg["settings"]))
        ordering = Ordering(settings, leg["by_epoch"], leg["shuffle"], self)
        parts = {}
        for name, stretches in leg["sources"].items():
            parts[name] = StoredRows([Stretch(*stretch) for stretch in stretches])
        if settings.mixture.weights:
            tracks = ordering.mixed(parts, settings.mixture, leg["steps"]).tracks(end)
        else:
            tracks = [ordering.track(ordering.plain(parts), end)]
        sizes = ordering.all_sizes
        tokens = (sizes.rows_before(end) - sizes.rows_before(self.history.step)) * settings.seq_len
        history = self.history.followed_by(tracks, end, digest(self.history.key, leg, end))
        return Past([*self.legs, leg], history, sizes, self.tokens + tokens)


@dataclass
class Ordering:
    """Makes a run's stream, which goes on from its past if it is a branch."""

    settings: ShapedSettings
    by_epoch: bool
    shuffle: bool
    past: Past

    @staticmethod
    def of_run(settings: ShapedSettings, by_epoch: bool, shuffle: bool) -> "Ordering":
        fork = Fork.of(settings) if settings.has_data else None
        return Ordering(settings, by_epoch, shuffle, Past.of(fork))

    @property
    def own_sizes(self) -> BatchSizes:
        return BatchSizes(self.settings.batch_rows, self.settings.batch_schedule)

    @property
    def all_sizes(self) -> BatchSizes:
        """With those of the runs before the fork."""
        if self.past.sizes is None:
            return self.own_sizes
        return self.own_sizes.after(self.past.sizes, self.past.history.step)

    @property
    def stores_order(self) -> bool:
        """A run of 0.1 shuffles by a permutation that it holds in memory. Later ones compute each place."""
        return self.settings.order_version == 1

    def plain(self, parts: Mapping[str, Rows]) -> CyclingStream:
        """All the sources as one. A mixture uses this only to measure its length in epochs."""
        rows = ConcatRows(list(parts.values()), list(parts))
        order = Epochs(len(rows), self.settings.order_seed, self.shuffle, self.stores_order)
        if self.settings.mixture.weights:
            return CyclingStream(rows, self.all_sizes, order)
        stream_type = ByEpoch if self.by_epoch else CyclingStream
        stream = stream_type(rows, self.own_sizes, order)
        if self.past.legs:
            track = self.past.history.go_on("the data", self.track(stream, 0))
            stream.order = track.order
            stream.begin_at(self.past.history.step, track.place)
        return stream

    def track(self, stream: CyclingStream, steps: int) -> Track:
        """Of a plain stream, after so many steps."""
        shuffling = ("epochs", self.settings.order_seed, self.shuffle, self.stores_order)
        return Track(tuple(stream.data.stretches()), stream.order, len(stream.data), shuffling, stream.first_row(steps))

    def mixed(self, parts: Mapping[str, Rows], mixture: MixtureSettings, steps: int) -> Mixture:
        settings = self.settings
        history = self.past.history if self.past.legs else None
        sizes = self.all_sizes
        seed = settings.order_seed
        return Mixture(parts, mixture, sizes, steps, settings.seq_len, seed, self.shuffle, history, self.stores_order)

    def steps_for(self, tokens: float) -> int:
        """The length of a run of so many tokens in all."""
        rows_before = self.own_sizes.rows_before(self.past.history.step)
        rows_to_go = (tokens - self.past.tokens) / self.settings.seq_len
        return max(1, self.own_sizes.steps_for(rows_before + rows_to_go))

    def facts(self, parts: Mapping[str, Rows], steps: int) -> dict[str, Any]:
        """The legs, for the run's record. This also tells the user of sources that could not simply go on."""
        if not self.settings.has_data:
            return {}
        for note in self.past.history.notes:
            notice(note)
        values = flatten(self.settings)
        leg = {
            "first_step": self.past.history.step,
            "steps": steps,
            "by_epoch": self.by_epoch,
            "shuffle": self.shuffle,
            "settings": {key: value for key, value in values.items() if key.partition(".")[0] in _ORDER_KEYS},
            "sources": {name: rows.stretches() for name, rows in parts.items() if len(rows)},
        }
        return {LEGS: [*self.past.legs, json.loads(json.dumps(leg))]}
