"""A loop count for each step of a looped model's training."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.batch import Batch
from treadle.data.stream import Stream, WrappedStream
from treadle.job import Job
from treadle.seeds import numpy_generator
from treadle.settings.loops import LoopSettings


class LoopCounts(WrappedStream):
    """The rows of another stream. The count follows from the seed and the step, so all ranks and resumes agree."""

    def __init__(self, stream: Stream, counts: Sequence[int], weights: Sequence[float], seed: int) -> None:
        super().__init__(stream)
        self.counts = counts
        self.seed = seed
        self.probs = np.divide(weights, sum(weights)) if weights else None

    def loops(self, step: int) -> int:
        return int(numpy_generator(self.seed, "loops", step).choice(self.counts, p=self.probs))

    def rows(self, step: int, start: int, stop: int) -> Batch:
        return replace(self.stream.rows(step, start, stop), loops=self.loops(step))

    def describe(self, step: int) -> dict[str, Any]:
        return self.stream.describe(step) | {"loops": self.loops(step)}


def with_loop_counts(job: Job, settings: LoopSettings) -> Job:
    """A looped model's job, with a count drawn for each step and an evaluation at each of --eval-loops."""
    counts = settings.eval_loops
    if not counts and len(set(settings.loops)) > 1 and "eval_loops" not in settings.given:
        counts = settings.loops
    evaluations = list(job.evaluations)
    if evaluations:
        for loops in dict.fromkeys(counts):
            adjust = functools.partial(_at_loops, loops)
            evaluations.append(replace(evaluations[0], name=f"eval/loops_{loops}", adjust=adjust))
    stream = job.stream
    if settings.loops:
        stream = LoopCounts(stream, settings.loops, settings.loop_probs, settings.seed)
    return replace(job, stream=stream, evaluations=evaluations)


def _at_loops(loops: int, batch: Batch, steps_done: int) -> Batch:
    return replace(batch, loops=loops)
