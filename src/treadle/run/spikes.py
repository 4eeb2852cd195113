"""Which steps --skip-steps and --skip-spikes pass over. Such a step reads its batch, and makes no update.

A spike is judged by the loss and the gradient norm of the whole step, which no layout changes beyond rounding, against
earlier ones that every checkpoint holds. So all ranks, all layouts and a resumed run decide alike.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from treadle.errors import SettingsError
from treadle.job import Job
from treadle.run.progress import Progress
from treadle.run.step_result import StepResult
from treadle.settings.fork import Fork

LEVEL_STEPS = 16
"""The usual value is the median of this many steps. Nothing is skipped until there are as many."""
NOISE_STEPS = 128
DEVIATIONS = 8
LEAST_LOSS_RISE = 0.1
"""As a share of the usual loss. Large batches have so little noise that a harmless rise is many deviations."""
LEAST_NORM_RATIO = 3.0
_MEDIAN_CHANGE = 0.954
"""The median difference between two draws of a normal distribution, in its deviations."""


def check_named_steps(job: Job) -> None:
    """Refuse a step of --skip-steps that the run will not take, unless it is inherited."""
    fork = Fork.of(job.settings)
    inherited = () if fork is None else fork.definition.get("skip_steps", ())
    for step in sorted(set(job.settings.skip_steps) - set(inherited)):
        if step > job.steps:
            raise SettingsError(f"--skip-steps names step {step:,}, and the run has {job.steps:,} steps. Leave it out.")
        if fork is not None and step <= fork.step:
            raise SettingsError(
                f"--skip-steps names step {step:,}, and the branch begins after step {fork.step:,}. "
                "Give --from an earlier checkpoint."
            )


def reason_to_skip(job: Job, progress: Progress, result: StepResult) -> str | None:
    """Why the step after `progress.step`, which gave `result`, must make no update. None if it may."""
    if progress.step + 1 in job.settings.skip_steps:
        return "--skip-steps names it"
    is_judged = job.settings.skip_spikes and result.finite and len(progress.recent_losses) >= LEVEL_STEPS
    if not is_judged or _data_changes(job, progress):
        return None
    usual_loss, noise = _level_and_noise(progress.recent_losses)
    if result.loss > usual_loss + max(DEVIATIONS * noise, LEAST_LOSS_RISE * abs(usual_loss)):
        return f"its loss is {result.loss:.4g}, where {usual_loss:.4g} is usual"
    # Norms vary by factors, so they are compared as logarithms.
    level, noise = _level_and_noise([_log(norm) for norm in progress.recent_norms])
    if _log(result.grad_norm) > level + max(DEVIATIONS * noise, math.log(LEAST_NORM_RATIO)):
        return f"its gradient norm is {result.grad_norm:.4g}, where {math.exp(level):.4g} is usual"
    return None


def remember(job: Job, progress: Progress, result: StepResult) -> None:
    """Add the step to the recent ones, even if it was skipped. A lasting rise then cannot stall the run."""
    if _data_changes(job, progress):
        progress.recent_losses = []
        progress.recent_norms = []
    if result.finite and result.has_targets:
        progress.recent_losses = [*progress.recent_losses, result.loss][-NOISE_STEPS:]
        progress.recent_norms = [*progress.recent_norms, result.grad_norm][-NOISE_STEPS:]


def _data_changes(job: Job, progress: Progress) -> bool:
    """A new stage of a mixture, or a new batch size, has other usual values."""
    return job.stream.announcement(progress.step) is not None


def _level_and_noise(values: Sequence[float]) -> tuple[float, float]:
    """The noise is measured from one step to the next, so that a falling loss does not count as noise."""
    changes = [abs(later - earlier) for earlier, later in itertools.pairwise(values)]
    return statistics.median(values[-LEVEL_STEPS:]), statistics.median(changes) / _MEDIAN_CHANGE


def _log(norm: float) -> float:
    return math.log(max(norm, 1e-30))
