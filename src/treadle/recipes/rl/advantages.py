"""How much better each completion did than the others of its prompt."""

import statistics
from collections.abc import Sequence

EPSILON = 1e-4

GroupRewards = Sequence[float | None]
"""None stands for a completion that no reward scored. It is left out of every mean and deviation."""


def scored(rewards: GroupRewards) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def are_equal(rewards: GroupRewards) -> bool:
    """Such a group teaches nothing."""
    return len(set(scored(rewards))) < 2


def advantages(groups: Sequence[GroupRewards], scale: str) -> list[list[float]]:
    """For each of a step's completions, its reward minus its group's mean. `scale` is none, group or step."""
    step_deviation = _deviation([reward for rewards in groups for reward in rewards])
    result = []
    for rewards in groups:
        if are_equal(rewards):  # exactly 0, which a rounded mean might not give
            result.append([0.0] * len(rewards))
            continue
        mean = statistics.fmean(scored(rewards))
        divisor = {"none": 1.0, "group": _deviation(rewards) + EPSILON, "step": step_deviation + EPSILON}[scale]
        result.append([0.0 if reward is None else (reward - mean) / divisor for reward in rewards])
    return result


def _deviation(rewards: GroupRewards) -> float:
    return 0.0 if are_equal(rewards) else statistics.stdev(scored(rewards))
