"""What makes one step better than another, and which runs keep their best."""

import math
from dataclasses import dataclass
from typing import Any

from treadle.job import Job
from treadle.objectives.tags import as_metrics
from treadle.settings.run import Settings

Results = dict[str, Any]
"""The evaluations of one step, by name."""

OVERFITTED = 0.05
"""By default the best weights replace the last if these are worse by more than this share."""


def main_result(results: Results | None) -> dict[str, Any]:
    """That of the first evaluation, which is the run's."""
    if not results:
        return {}
    return next(iter(results.values()))


def judged_ema(results: Results | None) -> bool:
    """Whether the run's figures are those of the moving average, which is then what ships."""
    return next(iter(results or {}), "").endswith("/ema")


@dataclass(frozen=True)
class Metric:
    name: str | None = None
    """A key of metrics.jsonl. None is the loss of the first evaluation."""
    higher_is_better: bool = False

    def value(self, results: Results | None) -> float | None:
        if self.name is None:
            return main_result(results).get("loss")
        metrics: dict[str, Any] = {}
        for name, result in (results or {}).items():
            metrics |= as_metrics(name, result)
        return metrics.get(self.name)

    def cost(self, results: Results | None) -> float:
        """Lower is better. A figure that is missing or not finite is worse than any other."""
        value = self.value(results)
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.higher_is_better else value


def metric_of(settings: Settings) -> Metric:
    return Metric()


def keeps_best(job: Job) -> bool:
    """By default, a run that can overfit does: one that passes over any of its data more than once."""
    if job.settings.keep_best is not None:
        return job.settings.keep_best
    if job.settings.ships_best:
        return True
    sources = job.facts.get("mixture", {}).get("components", {}).values()
    epochs = [figures.get("epochs", 0) for figures in (job.facts, *sources)]
    return bool(job.evaluations) and max(epochs) > 1


def has_overfitted(metric: Metric, last: Results | None, best: Results | None) -> bool:
    # A classifier's loss rises as it grows sure of itself, often while its accuracy still improves.
    last_accuracy = main_result(last).get("accuracy")
    best_accuracy = main_result(best).get("accuracy")
    if last_accuracy is not None and best_accuracy is not None and last_accuracy > best_accuracy:
        return False
    return metric.cost(last) - metric.cost(best) > OVERFITTED * abs(metric.cost(best))
