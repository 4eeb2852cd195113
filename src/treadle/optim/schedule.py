"""The learning rate schedule: one factor by which every peak learning rate is multiplied."""

import math
from dataclasses import replace
from typing import cast

from treadle.errors import SettingsError
from treadle.settings.optim import ScheduleSettings


class ResolvedSchedule(ScheduleSettings):
    """The type of a schedule once its lengths have been worked out in steps. See `resolve_schedule`."""

    warmup_steps: int
    decay_steps: int


def resolve_schedule(schedule: ScheduleSettings, steps: int) -> ResolvedSchedule:
    """The schedule for a run of `steps`, with its lengths in steps and no fractions."""
    warmup = _warmup_steps(schedule, steps)
    decay = _decay_steps(schedule, steps, warmup)
    if warmup + decay > steps:
        raise SettingsError(
            f"A warm-up of {warmup} steps and a decay of {decay} do not fit in {steps} steps. "
            "Lower --schedule.warmup-steps or --schedule.decay-steps, or raise --steps."
        )
    in_steps = replace(schedule, warmup_steps=warmup, decay_steps=decay, warmup_fraction=None, decay_fraction=None)
    return cast(ResolvedSchedule, in_steps)


def _warmup_steps(schedule: ScheduleSettings, steps: int) -> int:
    if schedule.warmup_fraction is None:
        return 0 if schedule.warmup_steps is None else schedule.warmup_steps
    warmup = _fraction_of(steps, schedule.warmup_fraction)
    # A short run keeps one step of warm-up, unless that step would have a learning rate of 0.
    if schedule.warmup_fraction > 0 and not schedule.warmup_from_zero:
        warmup = max(1, warmup)
    if schedule.warmup_steps is not None:
        warmup = min(warmup, schedule.warmup_steps)
    return warmup


def _decay_steps(schedule: ScheduleSettings, steps: int, warmup: int) -> int:
    after_warmup = max(0, steps - warmup)
    if schedule.decay_fraction is None:
        # A length given in steps is never shortened: if it does not fit, the run is refused.
        return after_warmup if schedule.decay_steps is None else schedule.decay_steps
    decay = min(_fraction_of(steps, schedule.decay_fraction), after_warmup)
    if schedule.decay_steps is not None:
        decay = min(decay, schedule.decay_steps)
    return decay


def _fraction_of(steps: int, fraction: float) -> int:
    return math.floor(round(fraction * steps, 6))  # 0.29 * 100 is a hair under 29


def rate_factor(schedule: ResolvedSchedule, steps: int, step: int) -> float:
    """The factor at `step`, from 0, in a run of `steps`."""
    if step < schedule.warmup_steps:
        if schedule.warmup_from_zero:
            return step / schedule.warmup_steps
        return (step + 1) / schedule.warmup_steps

    decay_start = steps - schedule.decay_steps
    progress = (step - decay_start) / max(1, schedule.decay_steps)
    progress = min(1.0, max(0.0, progress))
    if schedule.decay == "linear":
        remaining = 1 - progress
    else:
        remaining = (1 + math.cos(math.pi * progress)) / 2
    return schedule.floor + (1 - schedule.floor) * remaining
