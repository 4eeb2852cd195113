"""Jobs that are built only to be measured: before the length of the run is known, or without its data."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any

from treadle.job import Job
from treadle.settings.override import override
from treadle.settings.run import Settings

Build = Callable[[Settings], Job]
"""`recipes.building.build`. It is passed in, as this package may not import the recipes."""

TRIAL_STEPS = 10_000
"""The length of a run whose steps are timed."""


def trial_job(settings: Settings, build: Build) -> Job:
    """A job like the run's, for a run whose length is not yet known."""
    steps = settings.steps
    if steps is None:
        steps = TRIAL_STEPS + (settings.schedule.warmup_steps or 0) + (settings.schedule.decay_steps or 0)
    changes: dict[str, Any] = {"steps": steps}
    if settings.mixture.weights:
        # One stage with all the sources, as later stages and a target length would not fit the trial's.
        weights = {name: 1 if name in settings.mixture.trained else 0 for name in settings.mixture.named}
        changes["mixture"] = {"weights": weights, "stages": {}, "target_tokens": None, "exhausted": "wrap"}
    with redirect_stderr(io.StringIO()):  # its warnings are about a length that no run will have
        return build(override(settings, changes))


def without_data(settings: Settings) -> Settings:
    """Without data, a recipe builds its job on random tokens."""
    return override(settings, {"data": (), "eval_data": (), "mixture.sources": {}})
