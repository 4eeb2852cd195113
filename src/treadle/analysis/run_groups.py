"""Runs grouped by seed, and the groups sorted into scales of compute."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from treadle.analysis.method import higher_is_better
from treadle.analysis.runs import SEEDS, LoggedRun

T = TypeVar("T")

SAME_SCALE = 1.25
"""Budgets within this ratio count as equal, since steps are whole and a change moves a token's cost a little."""
_FOLLOWS_LENGTH = ("steps", "schedule.warmup_steps", "schedule.decay_steps", "optim.momentum_warmup")
"""The step count, and the settings whose defaults follow it."""


class RunGroup:
    """Runs that differ only in their seeds."""

    def __init__(self, runs: list[LoggedRun], metric: str) -> None:
        self.runs = runs
        self.metric = metric
        self.settings = runs[0].settings_without_seeds
        by_seed = {tuple(run.settings.get(key) for key in SEEDS): run for run in runs}
        self.seeds = list(by_seed.values())
        """One run for each seed, as a repeat of a seed says nothing about noise."""
        scores = [finite_score(run, metric) for run in self.seeds]
        self.scores = [score for score in scores if score is not None]
        self.score = statistics.fmean(self.scores) if self.scores else math.nan
        self.budget = statistics.fmean(run.budget for run in runs)
        self.scale = self.budget
        """The budget at which the group counts. A comparison moves it to that of the group's peers."""

    @property
    def name(self) -> str:
        return self.runs[0].name

    @property
    def rank_key(self) -> float:
        """The best group has the lowest."""
        return -self.score if higher_is_better(self.metric) else self.score

    @property
    def speed(self) -> Any:
        return _mean(run.speed for run in self.runs)

    def mean_score(self, metric: str) -> float | None:
        return _mean(finite_score(run, metric) for run in self.runs)

    def mean_summary(self, key: str) -> Any:
        """The mean of a figure of summary.json, or None if no run has it."""
        return _mean(run.summary.get(key) for run in self.runs)


def group_seeds(runs: Sequence[LoggedRun]) -> list[list[LoggedRun]]:
    """Runs that differ only in their seeds, and in what follows from those."""
    groups = []
    for alike in group_by(runs, _without_lengths):
        by_length: list[list[LoggedRun]] = []
        for run in alike:
            for group in by_length:
                if any(_same_length(run, member) for member in group):
                    group.append(run)
                    break
            else:
                by_length.append([run])
        groups += by_length
    return groups


def _without_lengths(run: LoggedRun) -> str:
    return repr(sorted(item for item in run.settings_without_seeds.items() if item[0] not in _FOLLOWS_LENGTH))


def _same_length(one: LoggedRun, other: LoggedRun) -> bool:
    """Under another seed documents pack into more or fewer rows, so the same epochs can take other step counts."""
    unequal = {key for key in _FOLLOWS_LENGTH if one.settings.get(key) != other.settings.get(key)}
    if not unequal:
        return True
    chosen = {*one.record.get("given", ()), *other.record.get("given", ())}
    if "steps" not in unequal or unequal & chosen:
        return False
    ours, theirs = one.record.get("data", {}), other.record.get("data", {})
    if ours.get("rows") == theirs.get("rows") or "epochs" not in ours or "epochs" not in theirs:
        return False
    # Each has its epochs rounded up to a whole step.
    epochs_a_step = max(ours["epochs"] / one.settings["steps"], theirs["epochs"] / other.settings["steps"])
    return abs(ours["epochs"] - theirs["epochs"]) <= epochs_a_step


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
