"""`quick` with a curriculum: the first steps see only the start of each sequence, and then more and more of it.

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
        share = min(1, (step + 1) / self.ramp_steps)
        return max(1, round(share * self.seq_len))

    def size(self, step: int) -> int:
        return self.stream.size(step)

    def rows(self, step: int, start: int, stop: int) -> treadle.Batch:
        batch = self.stream.rows(step, start, stop)
        return batch.slots(0, self.length(step))  # the first tokens of each sequence

    def describe(self, step: int) -> dict[str, float]:
        return self.stream.describe(step) | {"length": self.length(step)}  # for metrics.jsonl and the report


def build(settings: treadle.QuickSettings) -> treadle.Job:
    job = treadle.build(settings)
    return replace(job, stream=ShortFirst(job.stream, job.seq_len, ramp_steps=max(1, job.steps // 2)))
