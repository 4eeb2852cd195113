"""A loop count for each step of a looped model's training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.batch import Batch
from treadle.data.stream import Stream, WrappedStream
from treadle.seeds import numpy_generator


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
