"""`--minutes`: time a few steps here, and choose the length of the run, and for `quick` its depth."""

import io
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from treadle import collectives
from treadle.analysis.runs import LoggedRun, is_run
from treadle.data.stream import BatchSizes
from treadle.errors import SettingsError, notice
from treadle.job import Job
from treadle.ops import device as devices
from treadle.parallel import launch
from treadle.parallel.choose import check_job
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import flatten
from treadle.step import Trainer

Build = Callable[[Settings], Job]

DEPTH = "model.depth"
DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
"""From one to the next a model has about three times the parameters, and sees a third of the tokens."""
MOST_TOKENS_PER_PARAMETER = 25
MOST_PARAMETERS_PER_TOKEN = 10
"""Of the data. A larger model would only learn it by heart sooner."""
GOOD_EPOCHS, MOST_EPOCHS = 4, 10
TRIAL_STEPS = 10_000
"""The length of the run whose steps are timed."""

clock = time.perf_counter


@dataclass(frozen=True)
class Pace:
    """Times on this machine, in seconds."""

    settings: Settings
    row: float
    once: float
    """Placing the weights, compiling, and the last save."""
    evaluated_rows: int
    parameters: int
    data_tokens: float

    def rows(self, steps: int) -> int:
        return BatchSizes(self.settings.batch_rows or 1, self.settings.batch_schedule).rows_before(steps)

    def tokens(self, steps: int) -> int:
        return self.rows(steps) * (self.settings.seq_len or 1)

    def seconds(self, steps: int) -> float:
        every = self.settings.eval_every
        evaluations = -(-steps // every) if every else 1
        # A forward pass is a third of a step.
        return self.once + self.row * (self.rows(steps) + evaluations * self.evaluated_rows / 3)

    def steps_in(self, seconds: float) -> int:
        low, high = 1, 2**40
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.seconds(middle) <= seconds else (low, middle)
        return low


def choose_length(settings: Settings, out: Path, build: Build) -> Settings:
    """With `steps` in place of `minutes`. The time that choosing takes counts among the minutes."""
    assert settings.minutes is not None
    deadline = clock() + 60 * settings.minutes
    free_depth = DEPTH in flatten(settings) and DEPTH not in settings.given and settings.init is None
    if is_run(out):
        choice = _stored(out, free_depth)
        notice(f"{out} holds a run of {choice['steps']:,} steps, which keeps its length whatever --minutes says.")
        return override(settings, choice)
    if launch.needs_launcher(settings):
        choice = _chosen_by_ranks(settings, build, free_depth)
    else:
        choice = _timed(settings, build, free_depth, deadline)
    depth = f" at depth {choice[DEPTH]}" if free_depth else ""
    notice(f"{settings.minutes:g} minutes here are {choice['steps']:,} steps{depth}.")
    return override(settings, choice)


def measure_pace(settings: Settings, build: Build, seconds: float) -> Pace:
    """Train a throwaway model for about this long, and two steps at least. All ranks get the first's times."""
    job = trial_job(settings, build)
    launch.join(settings)
    started = clock()
    trainer = Trainer(job)
    trainer.step(0)
    warm, steps, rows = clock(), 0, 0
    while not steps or collectives.on_first_rank(lambda: clock() - warm < seconds):
        # From all over the run, whose windows, loop counts or mixture may change as it goes.
        steps += 1
        step = int(job.steps * (steps * 0.618034 % 1))
        trainer.step(step)
        rows += job.stream.size(step)
    first, rest = collectives.on_first_rank(lambda: (warm - started, clock() - warm))
    evaluated = sum(len(part) for evaluation in job.evaluations for part in evaluation.sets.values())
    once = 2 * max(0.0, first - rest / steps)
    data_tokens = job.facts.get("rows", math.inf) * job.seq_len
    return Pace(job.settings, rest / rows, once, evaluated, job.model.parameter_count(), data_tokens)


def trial_job(settings: Settings, build: Build) -> Job:
    """A job like the run's, for a run whose length is not yet known."""
    steps = settings.steps or TRIAL_STEPS + (settings.schedule.warmup_steps or 0) + (settings.schedule.decay_steps or 0)
    # One stage with all the sources, as later stages and a target length would not fit the trial's.
    weights = {name: int(name in settings.mixture.trained) for name in settings.mixture.named}
    timeless = {"mixture": {"weights": weights, "stages": {}, "target_tokens": None, "exhausted": "wrap"}}
    with redirect_stderr(io.StringIO()):  # its warnings are about a length that no run will have
        return build(override(settings, {"steps": steps} | (timeless if settings.mixture.weights else {})))


def _timed(settings: Settings, build: Build, free_depth: bool, deadline: float) -> dict[str, Any]:
    def left() -> float:
        return collectives.on_first_rank(lambda: deadline - clock())

    choice: dict[str, Any] = {DEPTH: _depth(settings, build, left)} if free_depth else {}
    pace = measure_pace(override(settings, choice), build, min(30.0, left() / 25))
    devices.forget_peak_memory(devices.choose(settings.device))
    steps = pace.steps_in(seconds := left())
    if pace.seconds(1) > seconds:
        notice(f"Warning: even one step does not fit in --minutes {settings.minutes:g}.")
    elif free_depth and (epochs := pace.tokens(steps) / pace.data_tokens) > MOST_EPOCHS:
        steps = math.ceil(steps * GOOD_EPOCHS / epochs)
        notice(
            f"In that time the model would read its data {epochs:,.0f} times and learn it by heart, so the run ends "
            f"early, after {GOOD_EPOCHS} epochs. Add data, or give --model.depth to use all the time."
        )
    return choice | {"steps": steps}


def _depth(settings: Settings, build: Build, left: Callable[[], float]) -> int:
    """The first at which the model can use all the tokens that there is time for, and does not see them too often."""
    chosen, data_tokens = 0, 0.0
    for depth in DEPTHS:
        try:
            pace = measure_pace(override(settings, {DEPTH: depth}), build, min(1.0, left() / 400))
        except SettingsError:
            if not chosen:
                raise
            break  # it does not fit in memory
        chosen, data_tokens, tokens = depth, data_tokens or pace.data_tokens, pace.tokens(pace.steps_in(left()))
        large_enough = tokens <= min(MOST_TOKENS_PER_PARAMETER * pace.parameters, GOOD_EPOCHS * data_tokens)
        if large_enough or pace.parameters > MOST_PARAMETERS_PER_TOKEN * data_tokens:
            break
        settings = without_data(settings)  # or each depth would learn a vocabulary of its own
    return chosen


def without_data(settings: Settings) -> Settings:
    """A recipe then stands random rows in for it."""
    return override(settings, {"data": (), "eval_data": (), "mixture.sources": {}})


def _chosen_by_ranks(settings: Settings, build: Build, free_depth: bool) -> dict[str, Any]:
    """Only the ranks themselves can time their layout. They choose, take one step of a throwaway run, and leave."""
    assert settings.minutes is not None
    # About what it takes a rank to start, which happens twice.
    starting = time.time() - psutil.Process().create_time()
    job = trial_job(settings, build)
    check_job(job)  # refuses what it can before any process starts
    with tempfile.TemporaryDirectory() as scratch:
        quiet = {"checkpoints": None, "push_to": None, "wandb.project": None, "wandb.entity": None, "save": True}
        minutes = settings.minutes - min(3 * min(starting, 5) / 60, settings.minutes / 4)
        launch.launch(override(settings, quiet | {"out": scratch, "stop_after": 1, "minutes": minutes}), "train")
        return _stored(Path(scratch), free_depth)


def _stored(out: Path, free_depth: bool) -> dict[str, Any]:
    defined = LoggedRun(out, out.name).settings
    return {key: defined[key] for key in ("steps", DEPTH)[: 1 + free_depth] if key in defined}
