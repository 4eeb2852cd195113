"""What comes before a step's passes: packing its pairs, the reference's log-probabilities, and KTO's first pass."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle import collectives
from treadle.batch import Batch
from treadle.checks.documents import documents
from treadle.data.chat.judged_rows import last_slots
from treadle.job import Job, Preparation, Prepared, Twin
from treadle.models.base import Model
from treadle.models.placing import place
from treadle.parallel.layout import Layout
from treadle.recipes.preference.objective import read_replies, reply_logprobs
from treadle.recipes.preference.reference import Reference


class PackReplies(Preparation):
    """A stream's row is one pair, so that the batch size counts pairs. They are packed here, to leave no padding."""

    def __init__(self, reference: Reference | None) -> None:
        self.reference = reference

    def start(self, job: Job, layout: Layout) -> None:
        if self.reference is not None:
            self.reference.compute(job, layout)

    def step(self, layout: Layout, step: int, batches: list[Batch]) -> Prepared:
        if self.reference is not None:
            batches = [self.reference.attach(batch) for batch in batches]
        return Prepared(layout.repack(batches))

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

    def start(self, job: Job, layout: Layout) -> None:
        super().start(job, layout)
        self.stream = job.stream
        self.frozen = job.frozen["reference"].model

    def step(self, layout: Layout, step: int, batches: list[Batch]) -> Prepared:
        z = self._z(layout, step)
        prepared = []
        for batch in batches:
            prepared.append(replace(batch, extras={**batch.extras, "z": torch.full_like(batch.weights, z)}))
        return Prepared(super().step(layout, step, prepared).batches, {"z": z})

    def _z(self, layout: Layout, step: int) -> float:
        # Every rank reads the whole step, so the mismatches do not depend on how it is shared out.
        records = self.stream.rows(step, 0, self.stream.size(step))
        joined = [batch for batch in mismatches(records) if batch.tokens.shape[1] <= self.longest]
        if not joined:
            return 0.0
        start, stop = layout.grid.rows(len(joined), layout.rank)

        def log_ratio(batch: Batch) -> float:
            policy = reply_logprobs(layout.model, batch, layout.model(batch).hidden)
            reference = reply_logprobs(self.frozen, batch, self.frozen(batch).hidden)
            return float((policy - reference).sum())

        own = sum(layout.apply(log_ratio, layout.repack(joined[start:stop] or [joined[0].blank()])))
        return max(0.0, sum(collectives.gather(own)) / len(joined))


def mismatches(records: Batch) -> list[Batch]:
    """In the data's order, each prompt with the reply of the record before it, and the first with the last's.

    A record that the step holds twice counts once, and a lone one gives none. Either would meet its own reply.
    """
    row_of = {number: row for row, number in enumerate(records.extras["reply"][last_slots(records)].tolist())}
    if len(row_of) < 2:
        return []
    rows = [records[row_of[number] : row_of[number] + 1].trimmed() for number in sorted(row_of)]
    return [_joined(row, rows[index - 1]) for index, row in enumerate(rows)]


def _joined(prompt_of: Batch, reply_of: Batch) -> Batch:
    # The last slot of a prompt is the first with a weight, as it predicts the reply's first token.
    prompt_end = int(prompt_of.weights[0].argmax())
    reply_start = int(reply_of.weights[0].argmax())
    tokens = torch.cat([prompt_of.tokens[0, : prompt_end + 1], reply_of.tokens[0, reply_start + 1 :]])
    weights = torch.cat([torch.zeros(prompt_end), reply_of.weights[0, reply_start:]])
    return replace(Batch.of_documents([tokens.tolist()]), weights=weights[None], begin_alike=True)
