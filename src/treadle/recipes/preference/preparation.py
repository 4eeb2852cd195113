"""What comes before a step's passes: packing its pairs, and giving them the reference's log-probabilities."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.checks.documents import documents
from treadle.data.chat.judged_rows import last_slots
from treadle.job import Job, Preparation, Prepared, Twin, Workload
from treadle.models.base import Model
from treadle.models.placing import place
from treadle.parallel.layout import Layout
from treadle.recipes.preference.objective import read_replies, reply_logprobs
from treadle.recipes.preference.reference import Reference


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
    """For a timing: the policy stands in for the reference model, whose pass over these rows would cost as much."""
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
