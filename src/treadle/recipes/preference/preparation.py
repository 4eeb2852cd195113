"""What comes before a step's passes: packing its pairs, the reference's log-probabilities, and KTO's first pass."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from treadle import collectives
from treadle.batch import Batch
from treadle.checks.documents import documents
from treadle.data.chat.judged_rows import last_slots
from treadle.data.stream import Rows
from treadle.job import Job, Preparation, Prepared, Twin, Workload
from treadle.models.base import Model
from treadle.models.placing import place
from treadle.parallel.layout import Layout
from treadle.recipes.preference.objective import read_replies, reply_logprobs
from treadle.recipes.preference.reference import Reference

RECORDS_AT_ONCE = 256
"""Of an evaluation set, for its mismatches."""


class PackReplies(Preparation):
    """A stream's row is one pair, so that the batch size counts pairs. They are packed here, to leave no padding."""

    def __init__(self, reference: Reference | None) -> None:
        self.reference = reference
        self.is_timed = False
        """A few steps are being timed, which must not wait for the reference's pass over all the data."""

    @property
    def workload(self) -> Workload:
        """The reference's pass is counted as one of the policy, in every epoch."""
        return Workload(repacks=True, policy_passes=0 if self.reference is None else 1)

    def for_timing(self) -> "PackReplies":
        timed = copy.copy(self)
        timed.is_timed = True
        return timed

    def start(self, job: Job, layout: Layout) -> None:
        if self.reference is not None and not self.is_timed:
            self.reference.compute(job, layout)

    def step(self, layout: Layout, step: int, batches: list[Batch]) -> Prepared:
        if self.reference is None:
            return Prepared(layout.repack(batches))
        if self.is_timed:
            return Prepared(_with_policy_as_reference(layout, layout.repack(batches)))
        return Prepared(layout.repack([self.reference.attach(batch) for batch in batches]))

    def twins(self, job: Job, batch: Batch) -> Sequence[Twin]:
        replies = read_replies(job.model, batch, job.model(batch))
        packed = replies.score if job.model.task == "reward" else replies.logp
        alone = _each_alone(job.model, batch)
        twins = [Twin("replies", packed, alone, "replies packed with their prompt shared, and each alone")]
        if self.reference is not None:
            files = self.reference.open_model()
            place(files.model, files.weights, batch.tokens.device, job.settings.seed)
            alone = _each_alone(files.model.eval(), batch)
            twins.append(Twin("reference", replies.reference_logp, alone, "its cached sums, and each reply alone"))
        return twins


def _with_policy_as_reference(layout: Layout, batches: list[Batch]) -> list[Batch]:
    """It costs what the reference's pass over these rows would."""
    model = layout.model
    sums = layout.apply(lambda batch: reply_logprobs(model, batch, model(batch).hidden).cpu(), batches)
    attached = []
    for batch, logprobs in zip(batches, sums, strict=True):
        reference = torch.zeros_like(batch.weights).masked_scatter(last_slots(batch), logprobs)
        attached.append(replace(batch, extras={**batch.extras, "reference": reference}))
    return attached


def _each_alone(model: Model, batch: Batch) -> Tensor:
    """Each reply's score or log-probability, as it is defined: from all the logits of a pass of its own."""
    values = []
    for document in documents(batch):
        alone = document.alone
        logits = model.head().logits(model(alone).hidden[0])  # [T, V]
        if model.task == "reward":
            values.append(logits[-1, 0])
        else:
            logprobs = logits[:-1].log_softmax(-1).gather(1, alone.tokens[0, 1:, None])[:, 0]
            values.append(logprobs @ alone.weights[0, :-1])
    return torch.stack(values)


class KtoFirstPass(PackReplies):
    """Also estimates z, the policy's divergence from the reference, on prompts that are joined to others' replies."""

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
        """All ranks give the same mismatches, in any number of parts."""

        def log_ratio(batch: Batch) -> float:
            policy = reply_logprobs(layout.model, batch, layout.model(batch).hidden)
            reference = reply_logprobs(self.frozen, batch, self.frozen(replace(batch, loops=None)).hidden)
            return float((policy - reference).sum())

        own_total = 0.0
        count = 0
        for part in parts:
            joined = [batch for batch in part if batch.tokens.shape[1] <= self.longest]
            if joined:
                start, stop = layout.grid.rows(len(joined), layout.rank)
                batches = layout.repack(joined[start:stop] or [joined[0].blank()])
                own_total += sum(layout.apply(log_ratio, batches, evaluating))
                count += len(joined)
        return max(0.0, sum(collectives.gather(own_total)) / max(1, count))


def _with_z(batch: Batch, z: float) -> Batch:
    return replace(batch, extras={**batch.extras, "z": torch.full_like(batch.weights, z)})


def mismatches(records: Batch) -> list[Batch]:
    """In the data's order, each prompt with the reply of the record before it, and the first with the last's.

    A record that the step holds twice counts once, and a lone one gives none. Either would meet its own reply.
    """
    row_of = {number: row for row, number in enumerate(records.extras["reply"][last_slots(records)].tolist())}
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
