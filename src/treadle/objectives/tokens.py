"""Predicting a token at each weighted slot: the next one, a reply's, or a masked one. The batch says which."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.models.base import Model, Output
from treadle.objectives.base import Objective
from treadle.ops.loss import at_targets, cross_entropy, log_probabilities


class TokenObjective(Objective):
    stateless = True
    targets_are_tokens = True

    def __init__(
        self,
        byte_lengths: np.ndarray | None = None,
        z_weight: float = 0.0,
        penalty_weight: float = 0.0,
        penalty_name: str = "router_z_loss",
    ) -> None:
        """`byte_lengths`, by token id, gives bits per byte.

        `z_weight` multiplies the z-loss of the logits, and `penalty_weight` the model's penalty, which is logged
        as `penalty_name`.
        """
        self.byte_lengths = None if byte_lengths is None else torch.as_tensor(byte_lengths, dtype=torch.long)
        self.z_weight = z_weight
        self.penalty_weight = penalty_weight
        self.penalty_name = penalty_name

    def counts(self, batch: Batch) -> dict[str, float]:
        targets = float(batch.weights.sum(dtype=torch.float64))
        counts = {"cross_entropy": targets}
        if self.z_weight:
            counts["z_loss"] = targets
        if self.penalty_weight:
            counts[self.penalty_name] = float(batch.real.sum())
        return counts

    def terms(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        loss, z_loss = cross_entropy(output.hidden, model.head(), batch.targets, batch.weights, self.z_weight)
        terms = {"cross_entropy": loss}
        if self.z_weight:
            terms["z_loss"] = z_loss
        if self.penalty_weight:
            assert output.penalty is not None, "this model returns no penalty"
            terms[self.penalty_name] = self.penalty_weight * output.penalty
        return terms

    def measure(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        weights, hidden, targets = at_targets(batch.weights, output.hidden, batch.targets)
        losses = -log_probabilities(hidden, model.head(), targets).cpu().double()
        weights = weights.cpu().double()
        targets = targets.cpu()
        sums = {"loss": weights @ losses, "weight": weights.sum()}
        if self.byte_lengths is not None:
            known = targets < len(self.byte_lengths)  # a model's vocabulary may be larger than its tokenizer's
            sums["bytes"] = weights[known] @ self.byte_lengths[targets[known]].double()
        return sums

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        figures = super().summarize(sums)
        byte_count = float(sums.get("bytes", 0))
        figures["bpb"] = None
        if byte_count:
            figures["bpb"] = float(sums["loss"]) / (byte_count * math.log(2))
        figures["perplexity"] = None
        if figures["loss"] is not None:
            figures["perplexity"] = math.exp(min(figures["loss"], 700))  # exp overflows a little above 700
        return figures
