"""Runs grouped by seed, and the groups sorted into scales of compute."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from treadle.analysis.runs import SEEDS, LoggedRun

T = TypeVar("T")

SAME_SCALE = 1.25
"""Budgets within this ratio are one scale: steps are whole, and a change moves the cost of a token a little."""


class RunGroup:
    """Runs that differ only in their seeds."""

    def __init__(self, runs: list[LoggedRun], metric: str) -> None:
        self.runs = runs
        self.settings = runs[0].settings_without_seeds
        # A repeat of one seed says nothing about noise, so each seed counts once.
        by_seed = {}
        for run in runs:
            seeds = tuple(run.settings.get(key) for key in SEEDS)
            by_seed[seeds] = finite_score(run, metric)
        self.scores = [score for score in by_seed.values() if score is not None]
        self.score = statistics.fmean(self.scores) if self.scores else math.nan
        self.budget = statistics.fmean(run.budget for run in runs)
        self.scale = self.budget
        """The budget at which the group counts. A comparison moves it to that of the group's peers."""

    @property
    def name(self) -> str:
        return self.runs[0].name

    @property
    def speed(self) -> Any:
        return _mean(run.speed for run in self.runs)

    def mean_score(self, metric: str) -> float | None:
        return _mean(finite_score(run, metric) for run in self.runs)

    def mean_summary(self, key: str) -> Any:
        """The mean of a figure of summary.json, or None if no run has it."""
        return _mean(run.summary.get(key) for run in self.runs)


def finite_score(run: LoggedRun, metric: str) -> float | None:
    score = run.scores.get(metric)
    if score is None or not math.isfinite(score):
        return None
    return score


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def split_by_settings(groups: Sequence[RunGroup], keys: Sequence[str]) -> list[list[RunGroup]]:
    """Groups that agree on these settings stay together."""
    return group_by(groups, lambda group: repr([group.settings.get(key) for key in keys]))


def tells_more_apart(groups: Sequence[RunGroup], keys: Sequence[str], new_key: str) -> bool:
    """Whether one more setting separates groups that `keys` alone do not."""
    return len(split_by_settings(groups, [*keys, new_key])) > len(split_by_settings(groups, keys))


def by_interest(groups: Sequence[RunGroup], keys: Iterable[str]) -> list[str]:
    """The recipe first, then the settings that the user chose, then those that followed from them."""
    given: set[str] = set()
    for group in groups:
        for run in group.runs:
            given.update(run.record.get("given", ()))
    length_given = bool(given & {"steps", "epochs", "tokens"})

    def priority(key: str) -> int:
        if key == "recipe":
            return 0
        if key == "steps" and length_given:  # it may follow from a budget, so it is the last of the chosen
            return 2
        return 1 if key in given else 3

    return sorted(keys, key=priority)


def scales_of(budgets: Sequence[float], given: Sequence[float]) -> list[float]:
    """The scale at which each budget counts: the nearest of those given, else the smallest budget of its cluster."""
    if given:
        return [nearest_scale(budget, given) for budget in budgets]
    scales = {}
    scale = 0.0
    for budget in sorted(budgets):
        if budget > SAME_SCALE * scale:
            scale = budget
        scales[budget] = scale
    return [scales[budget] for budget in budgets]


def nearest_scale(budget: float, scales: Sequence[float]) -> float:
    return min(scales, key=lambda scale: abs(math.log(scale / budget)))


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
