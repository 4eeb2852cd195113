"""Rows drawn from several components by weight, in stages. Any row's origin follows from its place alone."""

import bisect
import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from treadle.data.stream import BatchSizes, ConcatRows, CyclingStream, Rows
from treadle.errors import SettingsError
from treadle.seeds import derive, numpy_generator
from treadle.settings.mixture import MixtureSettings, stage_start


def rows_per_block(weights: Sequence[float], block_rows: int) -> list[int]:
    """Each weight's whole share, and a row more for the largest remainders; on a tie, for the first."""
    exact = [Fraction(str(weight)) for weight in weights]  # floats would break ties at random
    total = sum(exact)
    shares = [weight / total * block_rows for weight in exact]
    counts = [math.floor(share) for share in shares]
    for index in sorted(range(len(shares)), key=lambda n: counts[n] - shares[n])[: block_rows - sum(counts)]:
        counts[index] += 1
    return counts


def first_steps(starts: Sequence[str], sizes: BatchSizes, steps: int, block_rows: int) -> list[int]:
    """Where the stages begin. That must be where a step and a block begin together, so a share is rounded down."""
    rows = np.cumsum(np.array(sizes.sizes)[np.searchsorted(sizes.starts, np.arange(steps - 1), side="right") - 1])
    possible = (np.flatnonzero(rows % block_rows == 0) + 1).tolist()
    found = [0]
    for start in starts:
        given = stage_start(start)
        wanted = given if isinstance(given, int) else math.floor(given * steps)
        at = max(0, bisect.bisect_right(possible, wanted) - 1)
        step = possible[at] if possible else None
        if not found[-1] < wanted < steps:
            raise SettingsError(
                f"mixture.stages: the stage at {start} would never begin, or would leave no step to the one before. "
                f"In a run of {steps} steps, start it after step {found[-1]} and before step {steps}."
            )
        if step is None or step <= found[-1] or (isinstance(given, int) and step != given):
            near = [str(step) for step in possible[at : at + 2] if step > found[-1]]
            fits = sizes.rows_before(wanted)
            size = max(n for n in range(1, min(fits, block_rows) + 1) if fits % n == 0)
            cause = "is not on a block's boundary" if near else "would never begin"
            raise SettingsError(
                f"mixture.stages: the stage at {start} {cause}: a stage starts with a block of {block_rows} rows, and "
                f"step {wanted} of {steps} comes after {fits} rows. Use --mixture.block-rows {size}"
                + (f", or start it at step {' or '.join(near)}." if near else ", or a longer run.")
            )
        found.append(step)
    return found


class BlockShuffle:
    """A permutation that is never held whole: runs of neighbouring rows are shuffled, then rows within a window."""

    def __init__(self, count: int, seed: int, run_rows: int, window_runs: int) -> None:
        self.count, self.seed, self.run_rows, self.window = count, seed, run_rows, run_rows * window_runs
        self._within = functools.lru_cache(2)(self._window_order)

    @functools.cached_property
    def _runs(self) -> np.ndarray:
        whole = self.count // self.run_rows
        return np.append(numpy_generator(self.seed, "runs").permutation(whole), whole)  # the short run stays last

    def _window_order(self, number: int) -> np.ndarray:
        size = min(self.window, self.count - number * self.window)
        return numpy_generator(self.seed, "window", number).permutation(np.arange(size, dtype=np.int32))

    def __call__(self, places: np.ndarray) -> np.ndarray:
        windows, within = np.divmod(places, self.window)
        for number in np.unique(windows):
            within[windows == number] = self._within(int(number))[within[windows == number]]
        runs, offsets = np.divmod(windows * self.window + within, self.run_rows)
        return self._runs[runs] * self.run_rows + offsets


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
    ) -> None:
        self.names = mix.trained
        super().__init__(ConcatRows([parts[name] for name in self.names]), sizes, self._indices)
        self.indivisible = any(parts[name].indivisible for name in self.names)
        self.block_rows, self.seq_len, self.seed, self.shuffle = mix.block_rows, seq_len, seed, shuffle

        weights = [[stage.get(name, 0.0) for name in self.names] for stage in mix.stage_weights]
        self.weights = np.array(weights) / np.sum(weights, axis=1, keepdims=True)  # [stages, C]
        self.counts = np.array([rows_per_block(stage, mix.block_rows) for stage in weights])  # [stages, C]
        self._refuse_starved()
        self.first_steps = first_steps(list(mix.stages), sizes, steps, mix.block_rows)
        self.first_blocks = [sizes.rows_before(step) // mix.block_rows for step in self.first_steps]

        self.lengths = np.array([len(parts[name]) for name in self.names])  # [C]
        self.kept = self._simulated(mix.target_tokens, sizes.rows_before(steps) * seq_len)  # [C]
        self._offsets = np.cumsum(self.lengths) - self.lengths
        self._shuffles = [
            BlockShuffle(len(parts[name]), derive(seed, "component", name), mix.shuffle_rows, mix.shuffle_window)
            for name in self.names
        ]
        self._block = functools.lru_cache(2)(self._draw_block)
        self.steps = self._until_exhausted(mix.exhausted, steps)

    def _refuse_starved(self) -> None:
        for stage, component in np.argwhere((self.weights > 0) & (self.counts == 0)):
            enough = math.ceil(1 / self.weights[self.weights > 0].min())
            raise SettingsError(
                f"mixture: {self.names[component]!r} has {self.weights[stage, component]:.3g} of stage {stage}'s "
                f"weight, which gets no rows in a block of {self.block_rows}. "
                f"Raise the weight, set it to 0, or use --mixture.block-rows {enough} or more."
            )

    def _simulated(self, target: int | None, tokens: int) -> np.ndarray:
        if not self.lengths.all():
            raise SettingsError(f"mixture: {self.names[self.lengths.argmin()]!r} has no rows. Give it more data.")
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
                f"its {smallest:,} rows is kept. Make it {smallest * tokens} or less, or lengthen the run."
            )
        return kept

    def _until_exhausted(self, policy: str, steps: int) -> int:
        if policy == "stop-first":  # the most steps that repeat no row
            steps = bisect.bisect_left(range(1, steps + 1), True, key=lambda n: any(self.used(n) > self.kept))
        elif policy == "stop-last":  # the fewest that leave none unseen
            steps = bisect.bisect_left(range(steps), True, key=lambda n: all(self.used(n) >= self.kept))
        if steps <= self.first_steps[-1]:
            raise SettingsError(
                f"mixture.exhausted is {policy}, which ends the run after {steps} steps, so the stage at step "
                f"{self.first_steps[-1]} would never begin. Add data, start it sooner, or use --mixture.exhausted wrap."
            )
        return steps

    def _used_before(self, block: int) -> np.ndarray:
        """[C] rows taken from each component by all earlier blocks."""
        return np.diff(np.minimum([*self.first_blocks, block], block)) @ self.counts

    def _draw_block(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row of the block, its component and how many of that component's rows came before."""
        counts = self.counts[bisect.bisect_right(self.first_blocks, block) - 1]
        components = np.repeat(np.arange(len(counts)), counts)
        shuffled = numpy_generator(self.seed, "block", block).permutation(components)
        taken = np.empty_like(components)
        shift = self._used_before(block) - (np.cumsum(counts) - counts)
        taken[np.argsort(shuffled, kind="stable")] = np.arange(len(components)) + shift[components]
        return shuffled, taken

    def locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From places in the run's list of rows to components, and rows within them."""
        blocks, within = np.divmod(places, self.block_rows)
        components, rows = np.empty_like(places), np.empty_like(places)
        for block in np.unique(blocks):
            here = blocks == block
            components[here], rows[here] = (values[within[here]] for values in self._block(int(block)))
        rows %= self.kept[components]
        for component in np.unique(components) if self.shuffle else ():
            rows[components == component] = self._shuffles[component](rows[components == component])
        return components, rows

    def _indices(self, places: np.ndarray) -> np.ndarray:
        components, rows = self.locate(places)
        return self._offsets[components] + rows

    def used(self, steps: int) -> np.ndarray:
        """[C] rows that this many steps take from each component."""
        block, within = divmod(self.first_row(steps), self.block_rows)
        return self._used_before(block) + np.bincount(self._block(block)[0][:within], minlength=len(self.names))

    def stage(self, step: int) -> int:
        return bisect.bisect_right(self.first_steps, step) - 1

    def describe(self, step: int) -> dict[str, Any]:
        stage = self.stage(step)
        weights = zip(self.names, self.weights[stage].tolist(), strict=True) if step in self.first_steps else ()
        return {"mixture/stage": stage} | {f"mixture/weight/{name}": weight for name, weight in weights}

    def announcement(self, step: int) -> str | None:
        if step not in self.first_steps:
            return super().announcement(step)
        weights = self.weights[self.stage(step)]
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        shares = [f"{self.names[n]} {weights[n]:.1%}" for n in order[:10]]
        shares += [f"and {len(order) - 10} more"] * (len(order) > 10)
        news = f"Mixture stage {self.stage(step)} begins: {', '.join(shares)}."
        return " ".join(filter(None, [news, super().announcement(step)]))

    def facts(self) -> dict[str, Any]:
        used = self.used(self.steps).tolist()
        return {
            "block_rows": self.block_rows,
            "stages": [
                {"first_step": step, "rows_per_block": dict(zip(self.names, counts, strict=True))}
                for step, counts in zip(self.first_steps, self.counts.tolist(), strict=True)
            ],
            "components": {
                name: {
                    "rows": rows,
                    "rows_kept": kept,
                    "tokens": taken * self.seq_len,
                    "epochs": round(taken / kept, 4),
                }
                for name, rows, kept, taken in zip(
                    self.names, self.lengths.tolist(), self.kept.tolist(), used, strict=True
                )
            },
        }
