"""Training the runs of a sweep, one after another."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.analysis.sweep import SweepPoint
from treadle.analysis.trial_jobs import Build, trial_job
from treadle.errors import InputError, Interrupted, RunFailed, SettingsError, TreadleError, notice
from treadle.ops import device as devices
from treadle.parallel import launch
from treadle.settings.override import override
from treadle.settings.run import Settings

Train = Callable[[Settings], Mapping[str, Any]]
"""Trains a run, and returns its summary."""


@dataclass
class SweepOutcome:
    runs: int
    finished: list[Path] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """The first line of each error, by the run's name. The errors themselves would keep their models in memory."""
    only_refusals: bool = True
    """Whether every failure was bad input or settings."""

    def raise_failures(self) -> None:
        if not self.failures:
            return
        error_class = InputError if self.only_refusals else RunFailed
        raise error_class(self.failures_in_words())

    def failures_in_words(self) -> str:
        lines = [f"{len(self.failures)} of {self.runs} runs failed:"]
        lines += [f"  {name}: {message}" for name, message in self.failures.items()]
        return "\n".join(lines)


def train_sweep(points: Sequence[SweepPoint], train: Train, build: Build) -> SweepOutcome:
    """A run that fails does not stop the others. One that is interrupted does."""
    if launch.is_worker():  # after a failure, its ranks could not agree on how to go on
        raise SettingsError("A sweep starts each run's ranks itself. Run it without torchrun, and give --ranks.")
    outcome = SweepOutcome(len(points))
    for number, point in enumerate(points, 1):
        notice(f"Run {number} of {len(points)}: {point.name}")
        try:
            devices.forget_peak_memory(devices.choose(point.settings.device))
            status = train(sized_to_budget(point, build))["status"]
        except (Interrupted, KeyboardInterrupt):
            if outcome.failures:
                notice(outcome.failures_in_words())
            raise
        except Exception as error:
            notice(str(error) if isinstance(error, TreadleError) else traceback.format_exc())
            outcome.failures[point.name] = str(error).partition("\n")[0]
            if not isinstance(error, InputError):
                outcome.only_refusals = False
            continue
        if status == "done":
            outcome.finished.append(point.settings.run_folder)
    return outcome


def sized_to_budget(point: SweepPoint, build: Build) -> Settings:
    """With a budget, as many tokens as it buys this model. Budgets leave out the head."""
    if point.budget is None:
        return point.settings
    job = trial_job(point.settings, build)
    forward_flops = job.model.flops(job.seq_len).nominal - 2 * job.model.head().weight.numel()
    return override(point.settings, {"tokens": point.budget / (3 * forward_flops)})
