"""The arithmetic of judging a change: scaling laws, effective speedups, isoFLOP parabolas, and noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ASYMPTOTE, EXPONENT = 1.6, 0.0941
"""Marin's, for the Paloma macro loss under the Llama 3 tokenizer."""


@dataclass(frozen=True)
class Law:
    """loss = asymptote + coefficient * budget ** -exponent"""

    coefficient: float
    exponent: float = EXPONENT
    asymptote: float = ASYMPTOTE

    def __call__(self, budget: float) -> float:
        return self.asymptote + self.coefficient * budget**-self.exponent


def fit_law(budgets: Sequence[float], losses: Sequence[float], asymptote: float = ASYMPTOTE) -> Law:
    """Least squares of ln(loss - asymptote) on ln(budget)."""
    slope, intercept = statistics.linear_regression(
        [math.log(budget) for budget in budgets], [math.log(loss - asymptote) for loss in losses]
    )
    return Law(math.exp(intercept), -slope, asymptote)


def loss_factor(baseline: float, variant: float, asymptote: float = ASYMPTOTE, exponent: float = EXPONENT) -> float:
    """How many times its compute the baseline would need to reach the variant's loss, along a law through its own."""
    return math.exp(min(math.log((baseline - asymptote) / (variant - asymptote)) / exponent, 700))


def best_size(sizes: Sequence[float], losses: Sequence[float]) -> tuple[list[float], float | None]:
    """The parabola of loss in ln(size), highest power first, and its lowest point if that lies among the sizes."""
    a, b, c = np.polyfit(np.log(sizes), losses, 2).tolist()
    inside = a > 0 and math.log(min(sizes)) <= -b / (2 * a) <= math.log(max(sizes))
    return [a, b, c], math.exp(-b / (2 * a)) if inside else None


def chance_of_difference(ours: Sequence[float], theirs: Sequence[float]) -> float | None:
    """Welch's two-sided p-value. A lone seed borrows the other side's spread; two lone seeds have none."""
    few, many = sorted((ours, theirs), key=len)
    if len(many) < 2:
        return None
    errors = [statistics.variance(side if len(side) > 1 else many) / len(side) for side in (few, many)]
    difference = abs(statistics.fmean(few) - statistics.fmean(many))
    if not sum(errors):
        return 0.0 if difference else 1.0
    freedom = len(many) - 1.0
    if len(few) > 1:
        freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(few) - 1) + errors[1] ** 2 / freedom)
    # With t = sqrt(freedom) * tan(angle), Student's density is proportional to cos(angle) ** (freedom - 1).
    edge = math.atan(difference / math.sqrt(sum(errors) * freedom))
    midpoints = (np.arange(1000) + 0.5) / 1000

    def beyond(start: float) -> float:
        width = math.pi / 2 - start
        return width * float(np.mean(np.cos(start + width * midpoints) ** (freedom - 1)))

    return beyond(edge) / beyond(0.0)
