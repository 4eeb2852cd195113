"""Recovering masked tokens. Training is that of any tokens; evaluation says a little more."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from treadle.batch import Batch
from treadle.models.base import Model, Output
from treadle.objectives.tokens import TokenObjective


class MaskedObjective(TokenObjective):
    stateless = True

    def __init__(self, mask_id: int) -> None:
        super().__init__()
        self.mask_id = mask_id

    def measure(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        """Targets whose token stays in the input flatter the loss, so those behind MASK are also counted alone."""
        at_mask = batch.weights * (batch.tokens == self.mask_id)
        masked = super().measure(model, replace(batch, weights=at_mask), output)
        others = super().measure(model, replace(batch, weights=batch.weights - at_mask), output)
        sums = {}
        for key in masked:
            sums[key] = masked[key] + others[key]
            sums[f"masked_{key}"] = masked[key]
        # Only sums reach `summarize`, which divides this by the weight again.
        window = batch.window or getattr(model, "window", None) or 0
        sums["window"] = sums["weight"] * window
        return sums

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        figures = super().summarize(sums) | {"masked_loss": None, "window": None}
        if sums["masked_weight"]:
            figures["masked_loss"] = float(sums["masked_loss"]) / float(sums["masked_weight"])
        if sums["window"]:
            figures["window"] = round(float(sums["window"]) / float(sums["weight"]))
        return figures
