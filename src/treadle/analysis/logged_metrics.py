"""Sorting the metrics of some runs for a report: which need a chart, which repeat another, and which go together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from treadle.analysis.curves import Curve
from treadle.analysis.runs import LoggedRun

TRAINING, HELD_OUT, RATES, EXPERTS = "Training", "Held out", "Learning rates and norms", "Experts"
DATA, SPEED = "Data", "Speed and memory"
HEADINGS = (TRAINING, HELD_OUT, RATES, EXPERTS, DATA, SPEED)
_HEADING_BY_PATTERN = {
    r"(eval|task)/.*": HELD_OUT,
    r"lr|lr/.*|momentum|grad_norm|norm/.*": RATES,
    r"(.*/)?router/.*": EXPERTS,
    r"tokens|flops|epoch|mixture/.*|loops|mask|noise|window": DATA,
    r".*_per_s|.*_seconds|time|mfu.*|peak_memory_mb": SPEED,
}
_MARKED = ("mixture/stage", "skipped")
"""These are shown as marks on the other charts."""
_TOLERANCE = 1e-3
MOST_SKIPS = 20


@dataclass(eq=False)
class LoggedMetric:
    name: str
    curves: list[Curve]
    """One for each run. It is empty if the run did not log the metric."""
    repeats: list[str] = field(default_factory=list)
    """The metrics whose charts would look the same, each with how it follows from this one."""

    @property
    def heading(self) -> str:
        for pattern, heading in _HEADING_BY_PATTERN.items():
            if re.fullmatch(pattern, self.name, re.DOTALL):
                return heading
        return TRAINING

    @property
    def family(self) -> str:
        """Its name with * for the source, tensor or layer. The metrics of one family may share a chart."""
        first, *rest = self.name.split("/")
        if first == "eval" and rest:
            metric = rest[-1].removeprefix("macro_").removeprefix("micro_")
            return f"eval/*/{metric}"
        if first in ("norm", "mixture") and len(rest) > 1:
            return f"{first}/{rest[0]}/*"
        return re.sub(r"(?<=[./_])\d+(?=[./])", "*", self.name)

    @property
    def changes(self) -> bool:
        return any(len(curve.values) and np.ptp(curve.values) > 0 for curve in self.curves)


class Mark(NamedTuple):
    step: int
    label: str


def logged_metrics(runs: Sequence[LoggedRun]) -> tuple[list[LoggedMetric], list[LoggedMetric]]:
    """Those to draw, and those that have one value in each run."""
    names = dict.fromkeys(name for run in runs for name in run.curves.names if name not in _MARKED)
    drawn, flat = [], []
    by_shape: dict[object, list[LoggedMetric]] = {}
    for name in names:
        metric = LoggedMetric(name, [run.curves[name] for run in runs])
        if not metric.changes:
            flat.append(metric)
            continue
        if name == "norm/gradients" and "grad_norm" in names:  # the same metric, at fewer steps
            continue
        heading, owner, lengths = _shape(metric)
        candidates = by_shape.setdefault((heading, owner, lengths), [])
        overall = by_shape.get((heading, None, lengths), []) if owner else []  # a lone source equals the whole
        for earlier in (*candidates, *overall):
            relation = _relation(earlier, metric)
            if relation is not None:
                earlier.repeats.append(name + relation)
                break
        else:
            candidates.append(metric)
            drawn.append(metric)
    return drawn, flat


def _shape(metric: LoggedMetric) -> tuple[str, str | None, tuple[int, ...]]:
    """Only metrics that agree in this can repeat each other, so that thousands need not be compared in pairs."""
    owner = None
    if metric.name.startswith("norm/"):
        owner = metric.name
    elif metric.name.count("/") > 1:
        owner = metric.name.rpartition("/")[0]  # a source or a layer
    lengths = tuple(len(curve.steps) for curve in metric.curves)
    return metric.heading, owner, lengths


def _relation(earlier: LoggedMetric, later: LoggedMetric) -> str | None:
    """A remark on how `later` follows from `earlier`. It is empty if they are equal, and None if they are unrelated."""
    pairs = list(zip(earlier.curves, later.curves, strict=True))
    if not all(np.array_equal(first.steps, second.steps) for first, second in pairs):
        return None
    if later.name.endswith("perplexity") and earlier.name.endswith("loss"):
        is_exponential = all(np.allclose(np.log(second.values), first.values) for first, second in pairs)
        return " (its exponential)" if is_exponential else None
    if all(np.allclose(second.values, first.values, rtol=1e-9, atol=0) for first, second in pairs):
        return ""
    first, second = max(pairs, key=lambda pair: np.abs(pair[0].values).sum())  # the run in which it is largest
    factor = second.values.sum() / (first.values.sum() or 1)
    if (earlier.name, later.name) == ("loss", "cross_entropy"):  # the other terms have charts of their own
        gap = max(np.abs(second.values - first.values).max(initial=0) for first, second in pairs)
        return f" (to within {gap:.2g})" if gap < 0.005 * np.ptp(first.values) else None
    if abs(factor - 1) > 0.1 and all(_is_multiple(first, second, factor) for first, second in pairs):
        return f" (times {factor:.3g})"
    return None


def _is_multiple(first: Curve, second: Curve, factor: float) -> bool:
    if not len(first.values):
        return True
    error = np.abs(second.values - factor * first.values).max()
    return bool(error <= _TOLERANCE * np.ptp(second.values))


def marks(runs: Sequence[LoggedRun]) -> list[Mark]:
    """The first step of each mixture stage and batch size, the steps that were skipped, and each branch's fork."""
    found = set()
    for run in runs:
        if run.record.get("parent"):
            found.add(Mark(run.record["parent"]["step"], "fork"))
        stages = run.curves["mixture/stage"]
        for index in np.flatnonzero(np.diff(stages.values)) + 1:
            found.add(Mark(int(stages.steps[index]), f"mixture stage {stages.values[index]:.0f}"))
        last_step = run.curves["tokens"].steps.max(initial=0)
        for steps_done, rows in run.settings.get("batch_schedule") or ():
            if steps_done < last_step:
                found.add(Mark(steps_done + 1, f"batch size {rows}"))
        for step in run.curves["skipped"].steps[:MOST_SKIPS]:
            found.add(Mark(int(step), "skipped"))
    return sorted(found)
