"""One label for each document, predicted at its first slot. N documents, C classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batch import Batch
from treadle.models.base import Model, Output
from treadle.objectives.base import Objective
from treadle.ops.loss import at_targets

MOST_CONFUSED = 10


class ClassObjective(Objective):
    def __init__(
        self, labels: Sequence[str], class_weights: Sequence[float] | None = None, smoothing: float = 0.0
    ) -> None:
        """Weights and smoothing are as in PyTorch's cross-entropy. Evaluation has neither."""
        self.labels, self.smoothing = labels, smoothing
        self.class_weights = torch.tensor(class_weights or [1.0] * len(labels), dtype=torch.float32)

    def counts(self, batch: Batch) -> dict[str, float]:
        targets = batch.targets[batch.weights > 0].cpu()
        return {"cross_entropy": float(self.class_weights[targets].sum(dtype=torch.float64))}

    def terms(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        counted, hidden, targets = at_targets(batch.weights, output.hidden, batch.targets)
        logits = model.head().logits(hidden)  # [N, C]
        weights = self.class_weights.to(logits, non_blocking=True)
        losses = F.cross_entropy(logits, targets, weights, reduction="none", label_smoothing=self.smoothing)
        return {"cross_entropy": (counted * losses).sum()}

    def measure(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        slots, classes = batch.weights > 0, len(self.labels)
        logits, targets = model.head().logits(output.hidden[slots]).cpu(), batch.targets[slots].cpu()
        confusion = torch.bincount(targets * classes + logits.argmax(-1), minlength=classes**2)
        loss = F.cross_entropy(logits.double(), targets, reduction="sum")
        return {"loss": loss, "weight": confusion.sum(), "confusion": confusion.view(classes, classes)}

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        confusion = sums["confusion"].double()  # [C true, C predicted]
        right, either = confusion.diagonal(), confusion.sum(0) + confusion.sum(1)
        wrong = (confusion - right.diag()).flatten()
        worst = [n for n in wrong.argsort(descending=True, stable=True)[:MOST_CONFUSED].tolist() if wrong[n]]
        names, classes, seen = self.labels, len(self.labels), bool(either.any())
        return super().summarize(sums) | {
            "bpb": None,
            "accuracy": float(right.sum() / confusion.sum()) if seen else None,
            # Over the classes that occur or are predicted, as scikit-learn has it.
            "macro_f1": float((2 * right / either)[either > 0].mean()) if seen else None,
            "most_confused": [
                {"label": names[n // classes], "predicted": names[n % classes], "count": int(wrong[n])} for n in worst
            ],
        }
