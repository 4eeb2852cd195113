"""The one factor by which every peak rate is multiplied."""

import math
from dataclasses import replace

from treadle.errors import SettingsError
from treadle.settings.optim import ScheduleSettings


def resolve_schedule(schedule: ScheduleSettings, steps: int) -> ScheduleSettings:
    """With its lengths in steps."""
    least = 0 if schedule.warmup_from_zero or not schedule.warmup_fraction else 1
    warmup = _length(schedule.warmup_steps, schedule.warmup_fraction, steps, least) or 0
    decay = _length(schedule.decay_steps, schedule.decay_fraction, steps, 0)
    if decay is None or schedule.decay_fraction is not None:
        decay = max(0, min(steps if decay is None else decay, steps - warmup))
    if warmup + decay > steps:
        raise SettingsError(
            f"A warm-up of {warmup} steps and a decay of {decay} do not fit in {steps} steps. "
            "Lower --schedule.warmup-steps or --schedule.decay-steps, or raise --steps."
        )
    return replace(schedule, warmup_steps=warmup, decay_steps=decay, warmup_fraction=None, decay_fraction=None)


def _length(count: int | None, fraction: float | None, steps: int, least: int) -> int | None:
    if fraction is None:
        return count
    share = max(least, math.floor(round(fraction * steps, 6)))  # 0.03 * 100 is a hair under 3
    return share if count is None else min(count, share)


def rate_factor(schedule: ScheduleSettings, steps: int, step: int) -> float:
    """At `step`, from 0, of a resolved schedule."""
    warmup, decay = schedule.warmup_steps or 0, schedule.decay_steps or 0
    if step < warmup:
        return (step + (not schedule.warmup_from_zero)) / warmup
    done = min(1.0, max(0.0, (step - (steps - decay)) / max(1, decay)))
    left = 1 - done if schedule.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return schedule.floor + (1 - schedule.floor) * left
