"""`--minutes`: time a few steps here, and choose the length of the run, and for `quick` the model's depth."""

import bisect
import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from treadle import collectives
from treadle.analysis.runs import LoggedRun, is_run
from treadle.analysis.trial_jobs import Build, trial_job, without_data
from treadle.data.stream import BatchSizes
from treadle.errors import SettingsError, notice
from treadle.ops import device as devices
from treadle.parallel import launch
from treadle.parallel.choose import check_job
from treadle.settings.override import override
from treadle.settings.run import Settings, ShapedSettings
from treadle.settings.values import flatten
from treadle.step import Trainer

DEPTH = "model.depth"
DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
"""From one to the next a model has about three times the parameters, and sees a third of the tokens."""
MOST_TOKENS_PER_PARAMETER = 25
MOST_PARAMETERS_PER_TOKEN = 10
"""Of the data. A larger model would only learn it by heart sooner."""
GOOD_EPOCHS = 4
MOST_EPOCHS = 10
MOST_STEPS = 2**40

clock = time.perf_counter


@dataclass(frozen=True)
class Pace:
    """Times on this machine, in seconds."""

    settings: ShapedSettings
    row_seconds: float
    fixed_seconds: float
    """Placing the weights, compiling, and the last save."""
    evaluated_rows: int
    parameters: int
    data_tokens: float

    def rows(self, steps: int) -> int:
        return BatchSizes(self.settings.batch_rows, self.settings.batch_schedule).rows_before(steps)

    def tokens(self, steps: int) -> int:
        return self.rows(steps) * self.settings.seq_len

    def seconds(self, steps: int) -> float:
        evaluations = 1
        if self.settings.eval_every:
            evaluations = math.ceil(steps / self.settings.eval_every)
        # A forward pass is a third of a step.
        return self.fixed_seconds + self.row_seconds * (self.rows(steps) + evaluations * self.evaluated_rows / 3)

    def steps_in(self, seconds: float) -> int:
        """The most steps that fit in this time, and one at least."""
        fitting = bisect.bisect_right(range(1, MOST_STEPS), seconds, key=self.seconds)
        return max(1, fitting)


def choose_length(settings: Settings, out: Path, build: Build) -> Settings:
    """With `steps` in place of `minutes`. The time that choosing takes counts among the minutes."""
    assert settings.minutes is not None
    deadline = clock() + 60 * settings.minutes
    free_depth = DEPTH in flatten(settings) and DEPTH not in settings.given and settings.init is None
    if is_run(out):
        choice = _choice_of_run(out, free_depth)
        notice(f"{out} holds a run of {choice['steps']:,} steps, which keeps its length whatever --minutes says.")
        return override(settings, choice)
    if launch.needs_launcher(settings):
        choice = _choose_on_ranks(settings, build, free_depth)
    else:
        choice = _choose_here(settings, build, free_depth, deadline)
    depth = f" at depth {choice[DEPTH]}" if free_depth else ""
    notice(f"{settings.minutes:g} minutes here are {choice['steps']:,} steps{depth}.")
    return override(settings, choice)


def measure_pace(settings: Settings, build: Build, seconds: float) -> Pace:
    """Train a throwaway model for about this long, and two steps at least. All ranks get the first's times."""
    job = trial_job(settings, build)
    launch.join(settings)
    started = clock()
    trainer = Trainer(job.for_timing())
    trainer.step(0)
    warmed_up = clock()
    steps = 0
    rows = 0
    while steps == 0 or collectives.on_first_rank(lambda: clock() - warmed_up < seconds):
        steps += 1
        # Multiples of the golden ratio spread the steps over the run, whose windows, loops or mixture may change.
        step = int(job.steps * (steps * 0.618034 % 1))
        trainer.step(step)
        rows += job.stream.size(step)
    warmup_seconds, timed_seconds = collectives.on_first_rank(lambda: (warmed_up - started, clock() - warmed_up))

    setup_seconds = max(0.0, warmup_seconds - timed_seconds / steps)
    evaluated_rows = 0
    for evaluation in job.evaluations:
        evaluated_rows += sum(map(len, evaluation.sets.values()))
    return Pace(
        settings=job.settings,
        row_seconds=timed_seconds / rows,
        fixed_seconds=2 * setup_seconds,  # the last save is taken to cost as much again
        evaluated_rows=evaluated_rows,
        parameters=job.model.parameter_count(),
        data_tokens=job.facts.get("rows", math.inf) * job.seq_len,
    )


def _seconds_until(deadline: float) -> float:
    """By the first rank's clock, so that all ranks choose alike."""
    return collectives.on_first_rank(lambda: deadline - clock())


def _choose_here(settings: Settings, build: Build, free_depth: bool, deadline: float) -> dict[str, Any]:
    choice = {}
    if free_depth:
        choice[DEPTH] = _choose_depth(settings, build, deadline)
    trial_seconds = min(30.0, _seconds_until(deadline) / 25)
    pace = measure_pace(override(settings, choice), build, trial_seconds)
    devices.forget_peak_memory(devices.choose(settings.device))
    seconds = _seconds_until(deadline)
    steps = pace.steps_in(seconds)
    if pace.seconds(1) > seconds:
        notice(f"Warning: even one step does not fit in --minutes {settings.minutes:g}.")
    elif free_depth:
        epochs = pace.tokens(steps) / pace.data_tokens
        if epochs > MOST_EPOCHS:
            steps = math.ceil(steps * GOOD_EPOCHS / epochs)
            notice(
                f"In that time the model would read its data {epochs:,.0f} times and learn it by heart, so the run "
                f"ends early, after {GOOD_EPOCHS} epochs. Add data, or give --model.depth to use all the time."
            )
    choice["steps"] = steps
    return choice


def _choose_depth(settings: Settings, build: Build, deadline: float) -> int:
    """The first at which the model can use all the tokens that there is time for, and does not see them too often."""
    chosen = DEPTHS[0]
    data_tokens = 0.0
    for depth in DEPTHS:
        is_first = depth == DEPTHS[0]
        trial_seconds = min(1.0, _seconds_until(deadline) / 400)
        try:
            pace = measure_pace(override(settings, {DEPTH: depth}), build, trial_seconds)
        except SettingsError:
            if is_first:
                raise
            break  # it does not fit in memory
        chosen = depth
        if is_first:
            data_tokens = pace.data_tokens
            settings = without_data(settings)  # or each depth would learn a vocabulary of its own
        tokens = pace.tokens(pace.steps_in(_seconds_until(deadline)))
        large_enough = tokens <= min(MOST_TOKENS_PER_PARAMETER * pace.parameters, GOOD_EPOCHS * data_tokens)
        too_large_for_data = pace.parameters > MOST_PARAMETERS_PER_TOKEN * data_tokens
        if large_enough or too_large_for_data:
            break
    return chosen


def _choose_on_ranks(settings: Settings, build: Build, free_depth: bool) -> dict[str, Any]:
    """Only the ranks themselves can time their layout. They choose, take one step of a throwaway run, and leave."""
    assert settings.minutes is not None
    # A rank takes about as long to start as this process did. That is paid here, by the trial and by the run.
    startup_seconds = min(time.time() - psutil.Process().create_time(), 5)
    minutes = settings.minutes - min(3 * startup_seconds / 60, settings.minutes / 4)
    check_job(trial_job(settings, build))
    with tempfile.TemporaryDirectory() as scratch:
        throwaway = {
            "minutes": minutes,
            "stop_after": 1,
            "out": scratch,
            "save": True,
            "checkpoints": None,
            "push_to": None,
            "wandb.project": None,
            "wandb.entity": None,
        }
        launch.launch(override(settings, throwaway), "train")
        return _choice_of_run(Path(scratch), free_depth)


def _choice_of_run(out: Path, free_depth: bool) -> dict[str, Any]:
    """What a run that has begun chose."""
    run_settings = LoggedRun(out, out.name).settings
    keys = ["steps", DEPTH] if free_depth else ["steps"]
    return {key: run_settings[key] for key in keys if key in run_settings}
