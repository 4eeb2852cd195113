"""One label for each document, predicted at one of its slots. N documents, C classes."""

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
    stateless = True

    def __init__(
        self, labels: Sequence[str], class_weights: Sequence[float] | None = None, smoothing: float = 0.0
    ) -> None:
        """Weights and smoothing are as in PyTorch's cross-entropy. Evaluation has neither."""
        self.labels = labels
        self.smoothing = smoothing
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
        classes = len(self.labels)
        slots = batch.weights > 0
        logits = model.head().logits(output.hidden[slots]).cpu()
        targets = batch.targets[slots].cpu()
        confusion = torch.bincount(targets * classes + logits.argmax(-1), minlength=classes**2)
        loss = F.cross_entropy(logits.double(), targets, reduction="sum")
        return {"loss": loss, "weight": confusion.sum(), "confusion": confusion.view(classes, classes)}

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        confusion = sums["confusion"].double()  # [C true, C predicted]
        figures = super().summarize(sums) | {"bpb": None, "accuracy": None, "macro_f1": None}
        if confusion.any():
            correct = confusion.diagonal()
            true_and_predicted = confusion.sum(0) + confusion.sum(1)
            f1 = 2 * correct / true_and_predicted
            figures["accuracy"] = float(correct.sum() / confusion.sum())
            # Over the classes that occur or are predicted, as scikit-learn has it.
            figures["macro_f1"] = float(f1[true_and_predicted > 0].mean())
        return figures | {"classes": self._by_class(confusion), "most_confused": self._most_confused(confusion)}

    def _by_class(self, confusion: Tensor) -> list[dict[str, Any]]:
        """A class that is never predicted has no precision, and one that never occurs has no recall."""
        classes = []
        counts = torch.stack([confusion.diagonal(), confusion.sum(0), confusion.sum(1)], 1).long().tolist()
        for label, (correct, predicted, true) in zip(self.labels, counts, strict=True):
            precision = correct / predicted if predicted else None
            recall = correct / true if true else None
            f1 = 2 * correct / (predicted + true) if predicted + true else None
            classes.append({"label": label, "precision": precision, "recall": recall, "f1": f1, "count": true})
        return classes

    def _most_confused(self, confusion: Tensor) -> list[dict[str, Any]]:
        mistakes = confusion.clone().fill_diagonal_(0).flatten()
        pairs = []
        for cell in mistakes.argsort(descending=True, stable=True)[:MOST_CONFUSED].tolist():
            if mistakes[cell]:
                true, predicted = divmod(cell, len(self.labels))
                count = int(mistakes[cell])
                pairs.append({"label": self.labels[true], "predicted": self.labels[predicted], "count": count})
        return pairs
