"""KTO's first pass, which estimates z: the policy's KL divergence from the reference model.

It is measured on mismatches. Each is one record's prompt joined to another record's reply.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from treadle import collectives
from treadle.batch import Batch
from treadle.data.chat.judged_rows import last_slots
from treadle.data.stream import Rows
from treadle.job import Job, Prepared, Workload
from treadle.parallel.layout import Layout
from treadle.recipes.preference.objective import reply_logprobs
from treadle.recipes.preference.preparation import PackReplies
from treadle.recipes.preference.reference import Reference

RECORDS_AT_ONCE = 256
"""An evaluation set's mismatches are made from this many records at a time."""


class KtoFirstPass(PackReplies):
    """Also gives each batch the z of its step, or of its evaluation set."""

    def __init__(self, reference: Reference, longest: int) -> None:
        """A prompt and reply that come to more than `longest` tokens are left out of the estimate."""
        super().__init__(reference)
        self.longest = longest

    @property
    def workload(self) -> Workload:
        return Workload(repacks=True, policy_passes=2)

    def start(self, job: Job, layout: Layout) -> None:
        super().start(job, layout)
        self.stream = job.stream
        self.frozen = job.frozen["reference"].model

    def step(self, layout: Layout, step: int, batches: list[Batch]) -> Prepared:
        # Every rank reads the whole step, so the mismatches do not depend on how it is shared out.
        records = self.stream.rows(step, 0, self.stream.size(step))
        z = self._z(layout, [mismatches(records)], evaluating=False)
        return super().step(layout, step, [_with_z(batch, z) for batch in batches])

    def measure(self, layout: Layout, rows: Rows, adjust: Callable[[Batch], Batch]) -> dict[str, Tensor]:
        """The whole set counts as one step, so its loss is the one that is trained."""
        z = self._z(layout, _mismatches_of_set(rows, adjust), evaluating=True)
        return layout.measure(rows, lambda batch: _with_z(adjust(batch), z))

    def _z(self, layout: Layout, parts: Iterable[list[Batch]], evaluating: bool) -> float:
        """max(0, the mean log-ratio of the mismatches). Every rank gives all of them, and runs its own share."""

        def log_ratio(batch: Batch) -> float:
            policy = reply_logprobs(layout.model, batch, layout.model(batch).hidden)
            reference = reply_logprobs(self.frozen, batch, self.frozen(replace(batch, loops=None)).hidden)
            return float((policy - reference).sum())

        own_total = 0.0
        count = 0
        for part in parts:
            joined = [batch for batch in part if batch.tokens.shape[1] <= self.longest]
            if not joined:
                continue
            start, stop = layout.grid.rows(len(joined), layout.rank)
            batches = layout.repack(joined[start:stop] or [joined[0].blank()])
            own_total += sum(layout.apply(log_ratio, batches, evaluating))
            count += len(joined)
        total = sum(collectives.gather(own_total))
        return max(0.0, total / max(1, count))


def _with_z(batch: Batch, z: float) -> Batch:
    return replace(batch, extras={**batch.extras, "z": torch.full_like(batch.weights, z)})


def mismatches(records: Batch) -> list[Batch]:
    """In the data's order, each prompt with the reply of the record before it, and the first with the last's.

    A record that the step holds twice counts once, and a lone one gives none. Either would meet its own reply.
    """
    numbers = records.extras["reply"][last_slots(records)].tolist()
    row_of = {number: row for row, number in enumerate(numbers)}
    if len(row_of) < 2:
        return []
    rows = [records[row_of[number] : row_of[number] + 1].trimmed() for number in sorted(row_of)]
    return [_joined(row, rows[index - 1]) for index, row in enumerate(rows)]


def _mismatches_of_set(rows: Rows, adjust: Callable[[Batch], Batch]) -> Iterator[list[Batch]]:
    """The same for rows that are in the data's order, a part at a time."""
    if len(rows) < 2:
        return
    for start in range(0, len(rows), RECORDS_AT_ONCE):
        stop = min(start + RECORDS_AT_ONCE, len(rows))
        records = adjust(rows.take(np.arange(start - 1, stop) % len(rows)))
        singles = [records[row : row + 1].trimmed() for row in range(len(records))]
        yield [_joined(row, before) for before, row in pairwise(singles)]


def _joined(prompt_of: Batch, reply_of: Batch) -> Batch:
    # The last slot of a prompt is the first with a weight, as it predicts the reply's first token.
    prompt_end = int(prompt_of.weights[0].argmax())
    reply_start = int(reply_of.weights[0].argmax())
    tokens = torch.cat([prompt_of.tokens[0, : prompt_end + 1], reply_of.tokens[0, reply_start + 1 :]])
    weights = torch.cat([torch.zeros(prompt_end), reply_of.weights[0, reply_start:]])
    joined = Batch.of_documents([tokens.tolist()])
    return replace(joined, weights=weights[None], loops=prompt_of.loops, begin_alike=True)
