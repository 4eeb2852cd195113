"""What `rl` logs about its completions and their rewards, for a step and for an evaluation."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.inference.rewards import Score
from treadle.recipes.rl.advantages import are_equal, scored
from treadle.recipes.shared.prompts import Prompt
from treadle.recipes.shared.rollouts import Rollout, as_sample, drawing_figures


class Group(NamedTuple):
    """The completions of one prompt, with their scores."""

    rollouts: Sequence[Rollout]
    scores: Sequence[Score]

    @property
    def rewards(self) -> list[float | None]:
        return [score.total for score in self.scores]


def step_figures(groups: Sequence[Group], prompts: Sequence[Prompt]) -> dict[str, Any]:
    scores = [score for group in groups for score in group.scores]
    figures: dict[str, Any] = {}
    for name, rewards in _rewards_by_metric(scores).items():
        figures[name] = statistics.fmean(rewards) if rewards else None
    figures["equal_groups"] = statistics.fmean(are_equal(group.rewards) for group in groups)
    figures["unscored"] = statistics.fmean(score.total is None for score in scores)
    figures |= drawing_figures([rollout for group in groups for rollout in group.rollouts])
    figures["samples"] = _samples(groups, prompts)
    return figures


def _rewards_by_metric(scores: Sequence[Score]) -> dict[str, list[float]]:
    """The total rewards, and those of each reward function if there are several."""
    rewards = {"reward": scored([score.total for score in scores])}
    names = list(scores[0].parts)
    if len(names) > 1:
        for name in names:
            rewards[f"reward/{name}"] = scored([score.parts[name] for score in scores])
    return rewards


def _samples(groups: Sequence[Group], prompts: Sequence[Prompt]) -> list[dict[str, object]]:
    """The best and the worst completion of the first group whose rewards differ, or else one of the first group."""
    group = next((group for group in groups if not are_equal(group.rewards)), groups[0])
    rewards = group.rewards
    best = rewards.index(max(scored(rewards), default=None))
    worst = rewards.index(min(scored(rewards), default=None))
    samples = []
    for number in sorted({best, worst}):
        rollout = group.rollouts[number]
        samples.append(as_sample(prompts[rollout.prompt], rollout) | {"reward": rewards[number]})
    return samples


def evaluation_sums(rollouts: Sequence[Rollout], scores: Sequence[Score]) -> dict[str, Tensor]:
    """A sum and a count for each metric, so that those of several evaluation sets can be added up."""
    by_metric = _rewards_by_metric(scores)
    by_metric["finished"] = [rollout.finished for rollout in rollouts]
    by_metric["completion_length"] = [len(rollout.ids) for rollout in rollouts]
    sums = {"squares": sum(reward**2 for reward in by_metric["reward"])}
    for name, values in by_metric.items():
        sums[f"sum/{name}"] = sum(values)
        sums[f"count/{name}"] = len(values)
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in sums.items()}


def evaluation_figures(sums: Mapping[str, Tensor]) -> dict[str, Any]:
    """From `evaluation_sums`. The held-out loss is minus the reward, so the best step has the highest reward."""
    totals = {name: float(value) for name, value in sums.items()}
    figures: dict[str, Any] = {"loss": None}
    for key, total in totals.items():
        kind, _, name = key.partition("/")
        if kind == "sum" and totals[f"count/{name}"]:
            figures[name] = total / totals[f"count/{name}"]

    count = totals["count/reward"]
    if count:
        figures["loss"] = 0.0 - figures["reward"]  # a plain minus would print a reward of 0 as -0.0
        figures["reward_stderr"] = None
    if count > 1:
        variance = max(0.0, totals["squares"] - count * figures["reward"] ** 2) / (count - 1)
        figures["reward_stderr"] = math.sqrt(variance / count)
    figures["items"] = round(count)
    figures["left_out"] = round(totals["count/finished"] - count)  # the unscored ones
    return figures
