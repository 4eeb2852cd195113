"""The divergences between a student and its teacher. N tokens, V vocabulary."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.models.base import Model, Output
from treadle.objectives.base import Objective
from treadle.objectives.totals import reported
from treadle.ops.divergence import sum_in_chunks
from treadle.ops.loss import Head
from treadle.recipes.distill.settings import DistillSettings
from treadle.recipes.shared.rollouts import cut_head


def kl(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second) of log-probabilities [N, V] -> [N]"""
    return (first.exp() * (first - second)).sum(-1)


def jensen_shannon(student: Tensor, teacher: Tensor, mix: float) -> Tensor:
    mixture = torch.logaddexp(teacher + math.log(mix), student + math.log(1 - mix))
    return mix * kl(teacher, mixture) + (1 - mix) * kl(student, mixture)


def _softened(logprobs: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature)"""
    if temperature == 1:
        return logprobs
    return (logprobs / temperature).log_softmax(-1)


class DistillObjective(Objective):
    """temperature² times the mean divergence over the step's targets."""

    targets_are_tokens = True

    def __init__(self, settings: DistillSettings, teacher: Model, vocab_size: int) -> None:
        """Both heads are cut to `vocab_size`, as they may be padded to different sizes."""
        self.settings = settings
        self.teacher = teacher
        self.vocab_size = vocab_size

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Log-probabilities [N, V] -> [N]."""
        if self.settings.loss == "forward":
            return kl(teacher, student)
        if self.settings.loss == "reverse":
            return kl(student, teacher)
        return jensen_shannon(student, teacher, self.settings.mix)

    def counts(self, batch: Batch) -> dict[str, float]:
        counts = {"divergence": float(batch.weights.sum(dtype=torch.float64))}
        if self.settings.balance_weight:
            counts["balance_loss"] = float(batch.real.sum())
        return counts

    def terms(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        sums = self.measure(model, batch, output)
        terms = {"divergence": sums.pop("loss")}
        if self.settings.balance_weight:
            assert output.penalty is not None, "this model returns no penalty"
            terms["balance_loss"] = self.settings.balance_weight * output.penalty
        return terms | reported(sums)

    def measure(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        with torch.no_grad():
            teacher_hidden = self.teacher(replace(batch, loops=None)).hidden  # a loop count is the student's
        head = cut_head(model.head(), self.vocab_size)
        teacher_head = cut_head(self.teacher.head(), self.vocab_size)
        per_slot = (output.hidden, teacher_hidden, batch.targets)
        loss, nll, agreement = sum_in_chunks(partial(self._sums, head, teacher_head), batch.weights, *per_slot)
        return {"loss": loss, "nll": nll, "agreement": agreement, "weight": batch.weights.sum()}

    def _sums(
        self, head: Head, teacher_head: Head, weights: Tensor, hidden: Tensor, teacher_hidden: Tensor, targets: Tensor
    ) -> Tensor:
        """Three sums over a chunk of tokens: the loss, the targets' NLL, and how often the likeliest tokens agree."""
        temperature = self.settings.temperature
        plain = head.logits(hidden).log_softmax(-1)
        student = _softened(plain, temperature)
        with torch.no_grad():
            teacher = _softened(teacher_head.logits(teacher_hidden).log_softmax(-1), temperature)
            nll = -plain.gather(1, targets[:, None])[:, 0]
            agrees = student.argmax(-1) == teacher.argmax(-1)
        loss = temperature**2 * self.divergence(student, teacher)  # the factor keeps the gradient's size
        return (weights * torch.stack([loss, nll, agrees])).sum(-1)

    def describe(self, reported: Mapping[str, float]) -> dict[str, Any]:
        weight = reported["weight"]
        return {name: reported[name] / weight if weight else None for name in ("nll", "agreement")}

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        return super().summarize(sums) | self.describe({name: float(value) for name, value in sums.items()})
