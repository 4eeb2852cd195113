"""Rows drawn from several components in given shares, in stages. Any row's origin follows from its place alone.

The shares are what the settings, messages and metrics call a mixture's weights.
"""

import bisect
import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from treadle.data.history import History, Track
from treadle.data.permutation import Permutation, permutation
from treadle.data.stream import BatchSizes, ConcatRows, CyclingStream, Order, Rows
from treadle.errors import SettingsError
from treadle.seeds import derive, numpy_generator
from treadle.settings.mixture import MixtureSettings, stage_start

ANNOUNCED_COMPONENTS = 10
"""The announcement of a stage names at most this many."""


def rows_per_block(shares: Sequence[float], block_rows: int) -> list[int]:
    """Each share of a block rounded down, then a row more for the largest remainders; on a tie, for the first."""
    exact_shares = [Fraction(str(share)) for share in shares]  # floats would break ties at random
    total = sum(exact_shares)
    exact_rows = [share / total * block_rows for share in exact_shares]
    counts = [math.floor(rows) for rows in exact_rows]
    remainders = [rows % 1 for rows in exact_rows]
    largest_first = sorted(range(len(shares)), key=lambda index: -remainders[index])
    left_over = block_rows - sum(counts)
    for index in largest_first[:left_over]:
        counts[index] += 1
    return counts


def first_steps(starts: Sequence[str], sizes: BatchSizes, steps: int, block_rows: int) -> list[int]:
    """The step at which each stage begins, which must be one that begins a block.

    A start that is a fraction of the run is rounded down to such a step. One that is given in steps must be one.
    """
    boundaries = _steps_that_begin_a_block(sizes, steps, block_rows)
    stage_steps = [0]
    for start in starts:
        previous = stage_steps[-1]
        given = stage_start(start)
        in_steps = isinstance(given, int)
        wanted = int(given) if in_steps else math.floor(given * steps)
        if not previous < wanted < steps:
            raise SettingsError(
                f"mixture.stages: the stage at {start} would never begin, or would leave no step to the one before. "
                f"In a run of {steps} steps, start it after step {previous} and before step {steps}."
            )
        # The last boundary up to the wanted step and the next one; or the first two, if none is that early.
        index = max(0, bisect.bisect_right(boundaries, wanted) - 1)
        nearest = boundaries[index : index + 2]
        usable = bool(nearest) and nearest[0] > previous
        if not usable or (in_steps and nearest[0] != wanted):
            alternatives = [step for step in nearest if step > previous]
            raise _off_boundary(start, wanted, steps, sizes.rows_before(wanted), block_rows, alternatives)
        stage_steps.append(nearest[0])
    return stage_steps


def _steps_that_begin_a_block(sizes: BatchSizes, steps: int, block_rows: int) -> list[int]:
    """Apart from step 0."""
    phases = np.searchsorted(sizes.starts, np.arange(steps - 1), side="right") - 1
    rows_after_step = np.cumsum(np.array(sizes.sizes)[phases])
    ends_block = rows_after_step % block_rows == 0
    return (np.flatnonzero(ends_block) + 1).tolist()


def _off_boundary(
    start: str, wanted: int, steps: int, rows_before: int, block_rows: int, alternatives: Sequence[int]
) -> SettingsError:
    """The refusal of a stage's start, with a block size and steps that would work."""
    fitting_size = max(size for size in range(1, min(rows_before, block_rows) + 1) if rows_before % size == 0)
    if alternatives:
        cause = "is not on a block's boundary"
        other_fix = "start it at step " + " or ".join(map(str, alternatives))
    else:
        cause = "would never begin"
        other_fix = "a longer run"
    return SettingsError(
        f"mixture.stages: the stage at {start} {cause}: a stage starts with a block of {block_rows} sequences, "
        f"and step {wanted} of {steps} comes after {rows_before}. Use --mixture.block-rows {fitting_size}, "
        f"or {other_fix}."
    )


class BlockShuffle:
    """A permutation that is never held whole: runs of neighbouring rows are shuffled, then rows within a window."""

    def __init__(self, count: int, seed: int, run_rows: int, window_runs: int, stored: bool = False) -> None:
        """`stored` is as for `permutation`, and is about the order of the runs."""
        self.count = count
        self.seed = seed
        self.stored = stored
        self.run_rows = run_rows
        self.window = run_rows * window_runs
        self._window_order = functools.lru_cache(2)(self._draw_window_order)

    @functools.cached_property
    def _run_order(self) -> Permutation:
        return permutation(self.count // self.run_rows, self.seed, "runs", stored=self.stored)

    def _draw_window_order(self, number: int) -> np.ndarray:
        size = min(self.window, self.count - number * self.window)
        return numpy_generator(self.seed, "window", number).permutation(np.arange(size, dtype=np.int32))

    def __call__(self, places: np.ndarray) -> np.ndarray:
        windows, within = np.divmod(places, self.window)
        for number in np.unique(windows):
            in_window = windows == number
            within[in_window] = self._window_order(int(number))[within[in_window]]
        runs, offsets = np.divmod(windows * self.window + within, self.run_rows)
        is_whole = runs < self.count // self.run_rows  # the short run stays last
        runs[is_whole] = self._run_order(runs[is_whole])
        return runs * self.run_rows + offsets


class Mixture(CyclingStream):
    """The rows come in blocks, and every block of a stage holds the same number from each of C components."""

    def __init__(
        self,
        parts: Mapping[str, Rows],
        mix: MixtureSettings,
        sizes: BatchSizes,
        steps: int,
        seq_len: int,
        seed: int,
        shuffle: bool = True,
        history: History | None = None,
        stored: bool = False,
    ) -> None:
        """With the `history` of a branch, each component goes on where it was. `stored` is as for `permutation`."""
        self.names = mix.trained
        super().__init__(ConcatRows([parts[name] for name in self.names], self.names), sizes, self._indices)
        self.indivisible = any(parts[name].indivisible for name in self.names)
        self.block_rows = mix.block_rows
        self.seq_len = seq_len
        self.seed = seed
        self.shuffle = shuffle

        given_shares = []
        for stage in mix.stage_weights:
            given_shares.append([stage.get(name, 0.0) for name in self.names])
        self.shares = np.array(given_shares) / np.sum(given_shares, axis=1, keepdims=True)
        """[stages, C] each component's share of the rows. A stage's add up to 1."""
        self.counts = np.array([rows_per_block(shares, mix.block_rows) for shares in given_shares])
        """[stages, C] each component's rows in a block."""
        self._refuse_starved()
        self.first_steps = first_steps(list(mix.stages), sizes, steps, mix.block_rows)
        self.first_blocks = [sizes.rows_before(step) // mix.block_rows for step in self.first_steps]

        self.lengths = np.array([len(parts[name]) for name in self.names])
        """[C] each component's rows."""
        self.kept = self._rows_kept(mix.target_tokens, sizes.rows_before(steps) * seq_len)
        """[C] how many of those the run may use. After that many, the component repeats."""
        self._offsets = np.cumsum(self.lengths) - self.lengths
        self._parts = parts
        self._shuffling = (mix.shuffle_rows, mix.shuffle_window, stored)
        self._orders = [self._order_of(component) for component in range(len(self.names))]
        self._shifts = np.zeros_like(self.lengths)
        """[C] how much further each component is than this mixture alone would have brought it."""
        self._block = functools.lru_cache(2)(self._draw_block)
        self._fork_step = 0
        if history is not None:
            self._go_on(history)
        self.steps = self._until_exhausted(mix.exhausted, steps)

    def _order_of(self, component: int) -> Order:
        kept = self.kept[component]
        if not self.shuffle:
            return lambda places: places % kept
        seed = derive(self.seed, "component", self.names[component])
        shuffle = BlockShuffle(int(self.lengths[component]), seed, *self._shuffling)
        return lambda places: shuffle(places % kept)

    def tracks(self, steps: int) -> list[Track]:
        """Each component's, after so many steps."""
        tracks = []
        for name, order, kept, used in zip(self.names, self._orders, self.kept, self.used(steps), strict=True):
            shuffling = ("mixture", name, self.seed, self.shuffle, *self._shuffling)
            tracks.append(Track(tuple(self._parts[name].stretches()), order, int(kept), shuffling, int(used)))
        return tracks

    def _go_on(self, history: History) -> None:
        self._fork_step = history.step
        for component, own in enumerate(self.tracks(history.step)):
            track = history.go_on(self.names[component], own._replace(place=0))
            self._orders[component] = track.order
            self._shifts[component] = track.place - own.place

    def _refuse_starved(self) -> None:
        starved = np.argwhere((self.shares > 0) & (self.counts == 0))
        if len(starved):
            stage, component = starved[0]
            enough = math.ceil(1 / self.shares[self.shares > 0].min())
            raise SettingsError(
                f"mixture: {self.names[component]!r} has {self.shares[stage, component]:.3g} of stage {stage}'s "
                f"weight, which gets no sequences in a block of {self.block_rows}. "
                f"Raise the weight, set it to 0, or use --mixture.block-rows {enough} or more."
            )

    def _rows_kept(self, target: int | None, tokens: int) -> np.ndarray:
        """Simulated epoching: components shrink, so that a run of `tokens` repeats them as one of `target` would."""
        if not self.lengths.all():
            raise SettingsError(f"mixture: {self.names[self.lengths.argmin()]!r} has no sequences. Give it more data.")
        if target is None:
            return self.lengths
        if tokens > target:
            raise SettingsError(
                f"mixture.target_tokens is {target:,}, and the run is longer: {tokens:,} tokens. "
                f"Make it {tokens} or more, or shorten the run."
            )
        kept = np.array([int(length) * tokens // target for length in self.lengths])  # the product passes 64 bits
        if not kept.all():
            smallest = int(self.lengths.min())
            raise SettingsError(
                f"mixture.target_tokens {target:,} would leave {self.names[self.lengths.argmin()]!r} empty: none of "
                f"its {smallest:,} sequences is kept. Make it {smallest * tokens} or less, or lengthen the run."
            )
        return kept

    def _until_exhausted(self, policy: str, steps: int) -> int:
        """The run's steps, which the policy may lower."""

        def repeats_a_row(count: int) -> bool:
            return any(self.used(count) > self.kept)

        def sees_every_row(count: int) -> bool:
            return all(self.used(count) >= self.kept)

        # Both turn from False to True once as the count grows, so a binary search finds where.
        if policy == "stop-first":  # the most steps that repeat no row
            steps = bisect.bisect_left(range(1, steps + 1), True, key=repeats_a_row)
        elif policy == "stop-last":  # the fewest that leave none unseen
            steps = bisect.bisect_left(range(steps), True, key=sees_every_row)
        if steps <= self.first_steps[-1]:
            raise SettingsError(
                f"mixture.exhausted is {policy}, which ends the run after {steps} steps, so the stage at step "
                f"{self.first_steps[-1]} would never begin. Add data, start it sooner, or use --mixture.exhausted wrap."
            )
        return steps

    def _used_before(self, block: int) -> np.ndarray:
        """[C] rows taken from each component by all earlier blocks."""
        blocks_by_stage = np.diff(np.minimum([*self.first_blocks, block], block))
        return blocks_by_stage @ self.counts

    def _draw_block(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row of the block, its component and how many of that component's rows came before."""
        stage = bisect.bisect_right(self.first_blocks, block) - 1
        counts = self.counts[stage]
        # Number the rows as if they were sorted by component.
        sorted_components = np.repeat(np.arange(len(counts)), counts)
        component_starts = np.cumsum(counts) - counts
        within_component = np.arange(len(sorted_components)) - component_starts[sorted_components]
        sorted_rows = self._used_before(block)[sorted_components] + within_component
        # Shuffle which component comes where, and give each its numbers in order.
        components = numpy_generator(self.seed, "block", block).permutation(sorted_components)
        rows = np.empty_like(components)
        rows[np.argsort(components, kind="stable")] = sorted_rows
        return components, rows

    def locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From places in the run's list of rows to components, and rows within them."""
        blocks, within = np.divmod(places, self.block_rows)
        components = np.empty_like(places)
        rows = np.empty_like(places)
        for block in np.unique(blocks):
            in_block = blocks == block
            drawn_components, drawn_rows = self._block(int(block))
            components[in_block] = drawn_components[within[in_block]]
            rows[in_block] = drawn_rows[within[in_block]]
        rows += self._shifts[components]
        for component in np.unique(components):
            in_component = components == component
            rows[in_component] = self._orders[component](rows[in_component])
        return components, rows

    def _indices(self, places: np.ndarray) -> np.ndarray:
        components, rows = self.locate(places)
        return self._offsets[components] + rows

    def used(self, steps: int) -> np.ndarray:
        """[C] rows that this many steps take from each component."""
        block, within = divmod(self.first_row(steps), self.block_rows)
        components, _ = self._block(block)
        in_last_block = np.bincount(components[:within], minlength=len(self.names))
        return self._used_before(block) + in_last_block + self._shifts

    def stage(self, step: int) -> int:
        return bisect.bisect_right(self.first_steps, step) - 1

    def describe(self, step: int) -> dict[str, Any]:
        stage = self.stage(step)
        metrics: dict[str, Any] = {"mixture/stage": stage}
        if step in self.first_steps or step == self._fork_step:
            for name, share in zip(self.names, self.shares[stage].tolist(), strict=True):
                metrics[f"mixture/weight/{name}"] = share
        return metrics

    def announcement(self, step: int) -> str | None:
        batch_news = super().announcement(step)
        if step not in self.first_steps:
            return batch_news
        stage = self.stage(step)
        shares = self.shares[stage]
        largest_first = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        listed = [f"{self.names[index]} {shares[index]:.1%}" for index in largest_first[:ANNOUNCED_COMPONENTS]]
        if len(largest_first) > len(listed):
            listed.append(f"and {len(largest_first) - len(listed)} more")
        news = f"Mixture stage {stage} begins: {', '.join(listed)}."
        return news if batch_news is None else f"{news} {batch_news}"

    def facts(self) -> dict[str, Any]:
        """What the run's record says of the mixture."""
        stages = []
        for step, counts in zip(self.first_steps, self.counts.tolist(), strict=True):
            stages.append({"first_step": step, "rows_per_block": dict(zip(self.names, counts, strict=True))})
        used = self.used(self.steps).tolist()
        components = {}
        for index, name in enumerate(self.names):
            kept = int(self.kept[index])
            components[name] = {
                "rows": int(self.lengths[index]),
                "rows_kept": kept,
                "tokens": used[index] * self.seq_len,
                "epochs": round(used[index] / kept, 4),
            }
        return {"block_rows": self.block_rows, "stages": stages, "components": components}
