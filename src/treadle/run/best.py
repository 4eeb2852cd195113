"""What makes one step better than another, and which runs keep their best."""

import math
from dataclasses import dataclass
from typing import Any

from treadle.errors import SettingsError, suggestion
from treadle.job import Job
from treadle.objectives.tags import as_metrics
from treadle.settings.run import Settings

Results = dict[str, Any]
"""The evaluations of one step, by name."""

_LOSSES = ("loss", "bpb", "perplexity", "kl", "nll", "divergence")
"""The endings of the figures that are better when they are lower."""
_COUNTS = ("_stderr", "/items", "/left_out", "/tokens")
"""The endings of the figures that say nothing of a model's quality."""
OVERFITTED = 0.05
"""By default the best weights replace the last if these are worse by more than this share."""


def main_result(results: Results | None) -> dict[str, Any]:
    """The figures of the first evaluation that is not a task, which count as the run's own."""
    for name, result in (results or {}).items():
        if not name.startswith("task/"):
            return result
    return {}


def judged_ema(results: Results | None) -> bool:
    """Whether the run's figures are those of the moving average, which is then what ships."""
    return next(iter(results or {}), "").endswith("/ema")


@dataclass(frozen=True)
class Metric:
    name: str | None = None
    """A key of metrics.jsonl, or a figure that only one evaluation has. None is the loss of the first evaluation."""
    higher_is_better: bool = False

    def value(self, results: Results | None) -> float | None:
        if self.name is None:
            return main_result(results).get("loss")
        return next(iter(self._matches(results).values()), None)

    def check(self, results: Results) -> None:
        """Refuses a name that these first results lack, or have twice."""
        if self.name is None:
            return
        matches = self._matches(results)
        if len(matches) > 1:
            raise SettingsError(f"--best {self.name} could mean {' or '.join(matches)}. Name one of them.")
        if not matches:
            known = list(_figures(results))
            short = [key.rpartition("/")[2] for key in known]
            raise SettingsError(
                f"--best {self.name} is not a figure that this run can be judged by. "
                f"{suggestion(self.name, [*known, *short])} Tasks come from --task."
            )

    def _matches(self, results: Results | None) -> dict[str, float]:
        figures = _figures(results)
        keys = [self.name, *(f"{evaluation}/{self.name}" for evaluation in results or {})]
        if self.name == "loss":  # that of the first evaluation, as without --best
            keys = keys[:2]
        return {key: figures[key] for key in keys if key in figures}

    def cost(self, results: Results | None) -> float:
        """Lower is better. A figure that is missing or not finite is worse than any other."""
        value = self.value(results)
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.higher_is_better else value


def _figures(results: Results | None) -> dict[str, float]:
    """Those of the weights that would ship, by their keys in metrics.jsonl."""
    figures: dict[str, Any] = {}
    for name, result in (results or {}).items():
        if name.endswith("/ema") == judged_ema(results):
            figures |= as_metrics(name, result)
    return {key: value for key, value in figures.items() if value is not None and not key.endswith(_COUNTS)}


def metric_of(settings: Settings) -> Metric:
    if settings.best is None:
        return Metric()
    is_a_loss = settings.best.endswith(_LOSSES) and "reward/" not in settings.best
    return Metric(settings.best, higher_is_better=not is_a_loss)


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
    """How often the run passes over the source that it repeats most."""
    sources = job.facts.get("mixture", {}).get("components", {}).values()
    return max(figures.get("epochs", 0) for figures in (job.facts, *sources))


def has_overfitted(metric: Metric, last: Results | None, best: Results | None) -> bool:
    # A classifier's loss rises as it grows sure of itself, often while its accuracy still improves.
    last_accuracy = main_result(last).get("accuracy")
    best_accuracy = main_result(best).get("accuracy")
    if last_accuracy is not None and best_accuracy is not None and last_accuracy > best_accuracy:
        return False
    return metric.cost(last) - metric.cost(best) > OVERFITTED * abs(metric.cost(best))
