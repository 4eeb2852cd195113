"""A step's loss is a sum of terms, each divided by its count over the whole step. These carry the sums."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from treadle.batch import Batch

# Terms and statistics travel in one dictionary, so that one collective adds them up.
_TERM = "term/"
_STATISTIC = "statistic/"
_REPORTED = "reported/"
LARGEST = "largest/"
"""Under such a key, the largest value is kept in place of the sum."""


def reported(sums: Mapping[str, Tensor], largest: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Scalars for an objective to return beside its terms, under the same keys for every batch. They are no loss.

    `sums` are added up over the step, and of each of `largest` the maximum is kept. `Objective.describe` gets both.
    """
    marked = {_REPORTED + name: value.detach() for name, value in sums.items()}
    return marked | {LARGEST + name: value.detach() for name, value in (largest or {}).items()}


def loss_terms(terms: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without what is only reported."""
    return {name: term for name, term in terms.items() if not name.startswith((_REPORTED, LARGEST))}


def real_tokens(batches: Iterable[Batch]) -> int:
    # A blank row may still carry a context, which does not count.
    return sum(batch.real_tokens() for batch in batches if batch.real.any())


@dataclass(frozen=True)
class StepTotals:
    """One step, over all ranks."""

    terms: dict[str, float]
    """Already divided by their counts."""
    counts: dict[str, float]
    statistics: dict[str, Tensor]
    tokens: int
    reported: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, sums: Mapping[str, Any], counts: dict[str, float], loss_scale: float = 1.0) -> Self:
        terms = {name: float(sums[_TERM + name]) / loss_scale for name in counts}
        statistics = {key.removeprefix(_STATISTIC): value for key, value in sums.items() if key.startswith(_STATISTIC)}
        figures = {}
        for key, value in sums.items():
            if key.startswith((_REPORTED, LARGEST)):
                figures[key.partition("/")[2]] = float(value)
        return cls(terms, counts, statistics, int(sums["tokens"]), figures)


def microbatch_loss(
    terms: Mapping[str, Tensor], scales: Mapping[str, float], statistics: Mapping[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """A microbatch's part of the step's loss, and of its sums."""
    scaled = {name: term * scales[name] for name, term in loss_terms(terms).items()}
    loss = torch.stack(list(scaled.values())).sum()
    sums = {_TERM + name: term.detach() for name, term in scaled.items()}
    sums |= {name: value for name, value in terms.items() if name not in scaled}
    return loss, sums | statistic_sums(statistics)


def statistic_sums(statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_STATISTIC + name: value for name, value in statistics.items()}


def add(totals: dict[str, Any], more: Mapping[str, Any]) -> None:
    for name, value in more.items():
        if name not in totals:
            totals[name] = value
        elif name.startswith(LARGEST):
            totals[name] = torch.maximum(totals[name], value)
        else:
            totals[name] = totals[name] + value
