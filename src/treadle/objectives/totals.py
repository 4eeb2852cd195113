"""A step's loss is a sum of terms, each divided by its count over the whole step. These carry the sums."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from treadle.batch import Batch

# Terms and statistics travel in one dictionary, so that one collective adds them up.
_TERM = "term/"
_STATISTIC = "statistic/"


@dataclass(frozen=True)
class LocalStep:
    """This rank's part of one step, still on the host."""

    batches: list[Batch]
    counts: dict[str, float]
    """Each term's divisor, over this rank's rows."""

    @property
    def tokens(self) -> int:
        # A blank row may still carry a context, which does not count.
        return sum(batch.real_tokens() for batch in self.batches if batch.real.any())


@dataclass(frozen=True)
class StepTotals:
    """One step, over all ranks."""

    terms: dict[str, float]
    """Already divided by their counts."""
    counts: dict[str, float]
    statistics: dict[str, Tensor]
    tokens: int

    @classmethod
    def of(cls, sums: Mapping[str, Any], counts: dict[str, float], loss_scale: float = 1.0) -> Self:
        terms = {name: float(sums[_TERM + name]) / loss_scale for name in counts}
        statistics = {key.removeprefix(_STATISTIC): value for key, value in sums.items() if key.startswith(_STATISTIC)}
        return cls(terms, counts, statistics, int(sums["tokens"]))


def microbatch_loss(
    terms: Mapping[str, Tensor], scales: Mapping[str, float], statistics: Mapping[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """A microbatch's part of the step's loss, and of its sums."""
    scaled = {name: term * scales[name] for name, term in terms.items()}
    loss = torch.stack(list(scaled.values())).sum()
    sums = {_TERM + name: term.detach() for name, term in scaled.items()}
    return loss, sums | statistic_sums(statistics)


def statistic_sums(statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_STATISTIC + name: value for name, value in statistics.items()}


def add(totals: dict[str, Any], more: Mapping[str, Any]) -> None:
    for name, value in more.items():
        totals[name] = totals[name] + value if name in totals else value
