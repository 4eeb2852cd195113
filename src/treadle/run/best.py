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
    return bool(job.evaluations) and _most_epochs(job) > 1


def early_evaluations(job: Job) -> set[int]:
    """Further steps to evaluate at, as small data can be overfitted long before the first of --eval-every.

    They are the ends of epochs 1, 2, 3, 4, 6, 8, 12 and so on.
    """
    settings = job.settings
    if settings.ships_best or not keeps_best(job):  # --patience counts evaluations, so there the user sets them
        return set()
    steps_an_epoch = job.steps / _most_epochs(job)
    limit = min(settings.eval_every, job.steps * 2 / 3)  # later ones would hardly differ from the last
    steps = set()
    epochs = 1
    while epochs * steps_an_epoch < limit:
        steps |= {round(epochs * steps_an_epoch), round(epochs * 3 // 2 * steps_an_epoch)}
        epochs *= 2
    return {step for step in steps if step < limit}


def _most_epochs(job: Job) -> float:
    sources = job.facts.get("mixture", {}).get("components", {}).values()
    return max(figures.get("epochs", 0) for figures in (job.facts, *sources))


def has_overfitted(metric: Metric, last: Results | None, best: Results | None) -> bool:
    # A classifier's loss rises as it grows sure of itself, often while its accuracy still improves.
    last_accuracy = main_result(last).get("accuracy")
    best_accuracy = main_result(best).get("accuracy")
    if last_accuracy is not None and best_accuracy is not None and last_accuracy > best_accuracy:
        return False
    return metric.cost(last) - metric.cost(best) > OVERFITTED * abs(metric.cost(best))
