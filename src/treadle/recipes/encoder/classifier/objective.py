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
        # Sparse, as a table for 10,000 classes would take 800 MB, and nearly all of it would be 0.
        cells = torch.stack([targets, logits.argmax(-1)])
        confusion = torch.sparse_coo_tensor(cells, torch.ones(len(targets)), (classes, classes), check_invariants=False)
        loss = F.cross_entropy(logits.double(), targets, reduction="sum")
        return {"loss": loss, "weight": torch.tensor(len(targets)), "confusion": confusion.coalesce()}

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        confusion = sums["confusion"].to_sparse().double().coalesce()  # [C true, C predicted]
        rows, columns = confusion.indices()
        counts = confusion.values()
        classes = len(self.labels)
        true = torch.bincount(rows, counts, classes)  # [C]
        predicted = torch.bincount(columns, counts, classes)
        correct = torch.bincount(rows, counts * (rows == columns), classes)

        figures = super().summarize(sums) | {"bpb": None, "accuracy": None, "macro_f1": None}
        if true.any():
            f1 = 2 * correct / (true + predicted)
            figures["accuracy"] = float(correct.sum() / true.sum())
            # Over the classes that occur or are predicted, as scikit-learn has it.
            figures["macro_f1"] = float(f1[true + predicted > 0].mean())
        figures["classes"] = self._by_class(torch.stack([correct, predicted, true], 1))
        figures["most_confused"] = self._most_confused(confusion)
        return figures

    def _by_class(self, counts: Tensor) -> list[dict[str, Any]]:
        """counts [C, 3]. A class that is never predicted has no precision, and one that never occurs has no recall."""
        classes = []
        for label, (correct, predicted, true) in zip(self.labels, counts.long().tolist(), strict=True):
            precision = correct / predicted if predicted else None
            recall = correct / true if true else None
            f1 = 2 * correct / (predicted + true) if predicted + true else None
            classes.append({"label": label, "precision": precision, "recall": recall, "f1": f1, "count": true})
        return classes

    def _most_confused(self, confusion: Tensor) -> list[dict[str, Any]]:
        rows, columns = confusion.indices()
        mistakes = confusion.values() * (rows != columns)
        pairs = []
        for cell in mistakes.argsort(descending=True, stable=True)[:MOST_CONFUSED].tolist():
            if mistakes[cell]:
                true, predicted = self.labels[rows[cell]], self.labels[columns[cell]]
                pairs.append({"label": true, "predicted": predicted, "count": int(mistakes[cell])})
        return pairs
