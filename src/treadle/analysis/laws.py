"""The arithmetic of judging a change: scaling laws, effective speedups, isoFLOP parabolas, and noise."""

import bisect
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Marin's fit, for the Paloma macro loss under the Llama 3 tokenizer.
ASYMPTOTE = 1.6
EXPONENT = 0.0941

SIGNIFICANCE = 0.05
"""A difference with a higher p-value is called noise."""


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
    log_budgets = [math.log(budget) for budget in budgets]
    log_losses = [math.log(loss - asymptote) for loss in losses]
    slope, intercept = statistics.linear_regression(log_budgets, log_losses)
    return Law(math.exp(intercept), -slope, asymptote)


def loss_factor(baseline: float, variant: float, asymptote: float = ASYMPTOTE, exponent: float = EXPONENT) -> float:
    """How many times its compute the baseline would need to reach the variant's loss, along a law through its own."""
    log_factor = math.log((baseline - asymptote) / (variant - asymptote)) / exponent
    return math.exp(min(log_factor, 700))  # a float overflows just beyond


def best_size(sizes: Sequence[float], losses: Sequence[float]) -> tuple[list[float], float | None]:
    """The parabola of loss in ln(size), highest power first, and its lowest point if that lies among the sizes."""
    a, b, c = np.polyfit(np.log(sizes), losses, 2).tolist()
    parabola = [a, b, c]
    if a > 0:
        log_lowest = -b / (2 * a)
        if math.log(min(sizes)) <= log_lowest <= math.log(max(sizes)):
            return parabola, math.exp(log_lowest)
    return parabola, None


def p_value(ours: Sequence[float], theirs: Sequence[float]) -> float | None:
    """Of Welch's two-sided t-test. Two lone seeds have none."""
    if max(len(ours), len(theirs)) < 2:
        return None
    error, freedom = _standard_error(ours, theirs)
    difference = abs(statistics.fmean(ours) - statistics.fmean(theirs))
    if error == 0:
        return 0.0 if difference else 1.0
    return _student_tails(difference / error, freedom)


def margin_of_difference(ours: Sequence[float], theirs: Sequence[float]) -> float | None:
    """Half the width of Welch's 95% interval for the difference of the means. Two lone seeds have none."""
    if max(len(ours), len(theirs)) < 2:
        return None
    error, freedom = _standard_error(ours, theirs)
    candidates = np.arange(1.95, 12.8, 0.001)  # Student's t at 5% lies here for any degrees of freedom
    index = bisect.bisect_left(candidates, True, key=lambda t: _student_tails(t, freedom) <= SIGNIFICANCE)
    return error * float(candidates[index])


def _standard_error(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """Of the difference of the means, with its degrees of freedom. A lone seed borrows the other side's variance."""
    few, many = sorted((ours, theirs), key=len)
    # The variance of each side's mean.
    variance_many = statistics.variance(many) / len(many)
    variance_few = statistics.variance(few if len(few) > 1 else many) / len(few)
    variance = variance_few + variance_many
    freedom = len(many) - 1.0
    if len(few) > 1 and variance > 0:
        freedom = variance**2 / (variance_few**2 / (len(few) - 1) + variance_many**2 / freedom)
    return math.sqrt(variance), freedom


def _student_tails(t: float, freedom: float) -> float:
    """The probability beyond -t and t."""
    # With t = sqrt(freedom) * tan(angle), Student's density is proportional to cos(angle) ** (freedom - 1).
    angle = math.atan(t / math.sqrt(freedom))
    midpoints = (np.arange(1000) + 0.5) / 1000

    def area_beyond(start: float) -> float:
        width = math.pi / 2 - start
        return width * float(np.mean(np.cos(start + width * midpoints) ** (freedom - 1)))

    return area_beyond(angle) / area_beyond(0.0)
