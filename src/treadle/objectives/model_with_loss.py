"""The forward pass: the model, then the objective."""

from collections.abc import Callable
from typing import Any

from torch import nn

from treadle.batch import Batch
from treadle.models.base import Model
from treadle.objectives.base import Objective
from treadle.ops.profiling import profile_range


class ModelWithLoss(nn.Module):
    """The two as one module, so that a sharded head is whole where the objective uses it."""

    def __init__(self, model: Model, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, batch: Batch, instead: Callable[[Batch], Any] | None = None) -> Any:
        """The objective's terms, or in evaluation its measures, and the model's statistics.

        If `instead` is given, it is called with the batch in place of all that. A sharded head is whole for it too.
        """
        if instead is not None:
            return instead(batch)
        output = self.model(batch)
        with profile_range("loss"):
            if self.training:
                sums = self.objective.terms(self.model, batch, output)
            else:
                sums = self.objective.measure(self.model, batch, output)
        return sums, dict(output.statistics)
