"""`quick` with a curriculum: the first steps see only the start of each row, and then more and more of it.

treadle train examples/own_stream.py --data book.txt
"""

from dataclasses import replace

import treadle

RECIPE = "quick"


class ShortFirst(treadle.Stream):
    """A stream is a pure function of the step, so it resumes and splits over ranks with no state of its own."""

    def __init__(self, stream: treadle.Stream, seq_len: int, ramp_steps: int) -> None:
        self.stream = stream
        self.seq_len = seq_len
        self.ramp_steps = ramp_steps

    def length(self, step: int) -> int:
        return max(1, round(self.seq_len * min(1, (step + 1) / self.ramp_steps)))

    def size(self, step: int) -> int:
        return self.stream.size(step)

    def rows(self, step: int, start: int, stop: int) -> treadle.Batch:
        return self.stream.rows(step, start, stop).slots(0, self.length(step))

    def describe(self, step: int) -> dict[str, float]:
        return self.stream.describe(step) | {"length": self.length(step)}  # for metrics.jsonl and the report


def build(settings: treadle.QuickSettings) -> treadle.Job:
    job = treadle.build(settings)
    return replace(job, stream=ShortFirst(job.stream, job.seq_len, ramp_steps=max(1, job.steps // 2)))
