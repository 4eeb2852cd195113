"""Recovering masked tokens. Training is that of any tokens; evaluation says a little more."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from treadle.batch import Batch
from treadle.models.base import Model, Output
from treadle.objectives.tokens import TokenObjective


class MaskedObjective(TokenObjective):
    def __init__(self, mask_id: int) -> None:
        super().__init__()
        self.mask_id = mask_id

    def measure(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        """Targets that are in plain sight flatter the loss, so those behind MASK are also counted alone."""
        hidden = batch.weights * (batch.tokens == self.mask_id)
        masked = super().measure(model, replace(batch, weights=hidden), output)
        others = super().measure(model, replace(batch, weights=batch.weights - hidden), output)
        sums = {key: masked[key] + others[key] for key in masked} | {f"masked_{key}": masked[key] for key in masked}
        return sums | {"window": sums["weight"] * (batch.window or getattr(model, "window", None) or 0)}

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        masked, window = float(sums["masked_weight"]), float(sums["window"])
        return super().summarize(sums) | {
            "masked_loss": float(sums["masked_loss"]) / masked if masked else None,
            "window": round(window / float(sums["weight"])) if window else None,
        }
