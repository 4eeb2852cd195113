"""A variant's effective speedup over its baseline, and how far noise could have moved it."""

import math
import statistics
from typing import Any

from treadle.analysis import laws
from treadle.analysis.method import Method
from treadle.analysis.run_groups import RunGroup
from treadle.analysis.runs import LoggedRun

NORMAL_95 = 1.96
UNMEASURED_DRIFT = 0.1
"""How much a lone run's speed is taken to vary, if it logged too few lines to tell."""


def speedup(variant: RunGroup, baseline: RunGroup, method: Method) -> dict[str, Any]:
    """The baseline's time to the variant's loss, over the variant's. Times on unlike hardware say nothing.

    `interval` holds the speedup with 95% confidence or, where there is no speedup, the loss factor.
    """
    factor = laws.loss_factor(baseline.score, variant.score, method.asymptote or 0, method.exponent)
    figures: dict[str, Any] = {"loss_factor": factor, "budget_ratio": variant.budget / baseline.budget, "speedup": None}
    hardware = {repr(run.record.get("hardware")) for run in (*variant.runs, *baseline.runs)}
    timed = len(hardware) == 1
    estimate = factor
    if timed:
        baseline_seconds = baseline.mean_summary("tokens") / baseline.speed
        variant_seconds = variant.mean_summary("tokens") / variant.speed
        estimate = factor * baseline_seconds / variant_seconds
        figures["speedup"] = estimate
    margin = math.exp(min(_log_margin(variant, baseline, method, timed), 100))
    return figures | {"interval": [estimate / margin, estimate * margin]}


def is_faster(figures: dict[str, Any]) -> bool | None:
    """None if noise could explain the result."""
    low, high = figures["interval"]
    if low > 1:
        return True
    if high < 1:
        return False
    return None


def _log_margin(variant: RunGroup, baseline: RunGroup, method: Method, timed: bool) -> float:
    """Half the interval of the speedup's logarithm."""
    asymptote = method.asymptote or 0
    merits = []
    for group in (variant, baseline):
        merits.append([_log_merit(run, group.metric, method, timed) for run in group.seeds])
    seed_margin = laws.margin_of_difference(*merits)
    has_seeds = seed_margin is not None
    if seed_margin is None:
        slopes = [1 / (method.exponent * (group.score - asymptote)) for group in (variant, baseline)]
        seed_margin = NORMAL_95 * method.loss_noise * math.hypot(*slopes)
    if not timed:
        return seed_margin
    # A machine's speed drifts, and a sweep runs one group after another. So more seeds do not average this away.
    drifts = [_drift(group, unmeasured=0.0 if has_seeds else UNMEASURED_DRIFT) for group in (variant, baseline)]
    return math.hypot(seed_margin, NORMAL_95 * math.hypot(*drifts))


def _log_merit(run: LoggedRun, metric: str, method: Method, timed: bool) -> float:
    """The logarithm of one run's speedup over another is the difference of these."""
    merit = -math.log(run.scores[metric] - (method.asymptote or 0)) / method.exponent
    if timed:
        merit -= math.log(run.summary["tokens"] / run.speed)
    return merit


def _drift(group: RunGroup, unmeasured: float) -> float:
    """The relative standard deviation of the speed within a run, from one stretch of steps to the next."""
    spreads = []
    for run in group.runs:
        speeds = run.recent_speeds
        if len(speeds) >= 3:
            spreads.append(statistics.stdev(map(math.log, speeds)))
    return statistics.fmean(spreads) if spreads else unmeasured
