"""Writing the targets, while staying near the base."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.models.base import Model, Output
from treadle.objectives.tokens import TokenObjective
from treadle.ops.loss import chunks, cross_entropy


class WriterObjective(TokenObjective):
    def __init__(self, byte_lengths: np.ndarray | None = None, kl_weight: float = 0.0) -> None:
        super().__init__(byte_lengths)
        self.kl_weight = kl_weight

    def counts(self, batch: Batch) -> dict[str, float]:
        counts = {"nll": float(batch.weights.sum())}
        if self.kl_weight:
            counts["kl_loss"] = counts["nll"]
        return counts

    def terms(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        terms = {"nll": cross_entropy(output.hidden, model.head(), batch.targets, batch.weights)[0]}
        if self.kl_weight:
            assert output.penalty is not None, "the model holds no base"
            terms["kl_loss"] = self.kl_weight * output.penalty
        return terms

    def measure(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        """Greedy decoding gives a field's tokens exactly if each is the likeliest, so nothing need be generated."""
        head = model.head()
        written = batch.weights > 0
        hidden = output.hidden[written]
        missed = torch.zeros_like(written)
        if len(hidden):
            likeliest = torch.cat([head.logits(hidden[rows]).argmax(-1) for rows in chunks(hidden, head)])
            missed[written] = likeliest != batch.targets[written]
        fields = written.any(1)
        return super().measure(model, batch, output) | {
            "fields": fields.sum(),
            "exact": (fields & ~missed.any(1)).sum(),
        }

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        fields = int(sums["fields"])
        exact_match = float(sums["exact"]) / fields if fields else None
        return super().summarize(sums) | {"fields": fields, "exact_match": exact_match}
