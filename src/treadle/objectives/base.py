"""What the loop asks of an objective."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle.batch import Batch
from treadle.models.base import Model, Output
from treadle.objectives.totals import loss_terms


class Objective:
    """The loss is a sum of named terms. Each is a sum over the batch, never a mean.

    The divisors are added up over all microbatches and ranks first, so the result does not depend on the split.
    """

    stateless: bool = False
    """`terms` changes no attribute, so a CPU may call it from several threads at once. A subclass must set it again."""

    targets_are_tokens: bool = False
    """The targets are token ids and not class labels, so `check` shows them as text and checks their alignment."""

    def counts(self, batch: Batch) -> dict[str, float]:
        """Each term's divisor, from the batch alone."""
        raise NotImplementedError

    def terms(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        """Each term's sum, under the keys of `counts`. Sums that are no loss can be added with `totals.reported`."""
        raise NotImplementedError

    def describe(self, reported: Mapping[str, float]) -> dict[str, Any]:
        """Figures for a step's line of metrics, from what `terms` reported, added up over the whole step."""
        return dict(reported)

    def measure(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        """Sums for evaluation: `loss`, its divisor `weight`, and whatever else `summarize` reads.

        By default the loss is the first term.
        """
        loss = next(iter(loss_terms(self.terms(model, batch, output)).values()))
        count = next(iter(self.counts(batch).values()))
        return {"loss": loss, "weight": loss.new_tensor(count)}

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        """Figures from what `measure` gave, added up over a data set. `loss` is the one that picks the best step."""
        count = float(sums["weight"])
        loss = float(sums["loss"]) / count if count else None
        return {"loss": loss, "tokens": round(count)}
