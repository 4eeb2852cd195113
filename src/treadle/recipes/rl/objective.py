"""The policy-gradient losses. Every tensor is [B, T], with a value for each drawn token.

A batch brings these extras:

    advantage   that of the token's completion
    drawn       the token's log-probability when it was drawn
    old         the same from a training pass, if the weights will change while the completions are in use
    reference   the same under the reference, if there is a KL penalty
    divisor     the token's part of the loss's divisor
    tokens      the token's part of the step's token count, by which the metrics are divided

Summed over the step, the last two also count the completions that have no advantage, which are never run.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.models.base import Model, Output
from treadle.objectives.base import Objective
from treadle.objectives.totals import reported
from treadle.recipes.rl.metrics import evaluation_figures
from treadle.recipes.rl.settings import RLSettings
from treadle.recipes.shared.rollouts import Sampler


def clipped_loss(ratio: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's loss, and where it is clipped."""
    plain = ratio * advantage
    clipped = ratio.clamp(1 - low, 1 + high) * advantage
    return -torch.minimum(plain, clipped), clipped < plain


def cispo_loss(ratio: Tensor, advantage: Tensor, logprobs: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """The ratio is only a weight, so a token that is capped still has a gradient."""
    weight = ratio.detach().clamp(max=cap)
    return -weight * advantage * logprobs, (ratio > cap) & (advantage != 0)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(policy || reference), from the drawn token alone. It is never negative."""
    difference = reference - logprobs
    return difference.exp() - difference - 1


def completion_means(values: Tensor, batch: Batch) -> Tensor:
    """At each token, the mean of `values` over its completion."""
    is_target = (batch.weights > 0).float()
    completions = (batch.positions == 0).cumsum(1) - 1  # numbered within each row
    sums = torch.zeros_like(values).scatter_add(1, completions, values * is_target)
    lengths = torch.zeros_like(values).scatter_add(1, completions, is_target)
    return (sums / lengths.clamp(min=1)).gather(1, completions)


class PolicyObjective(Objective):
    """The surrogate loss plus --kl-weight times the KL estimate, each summed over tokens and divided by --divisor."""

    stateless = True
    targets_are_tokens = True

    def __init__(self, settings: RLSettings, sampler: Sampler) -> None:
        self.settings = settings
        self.sampler = sampler

    def token_losses(self, logprobs: Tensor, old: Tensor, advantage: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether it was clipped."""
        settings = self.settings
        log_ratio = logprobs - old
        if settings.surrogate == "cispo":
            return cispo_loss(log_ratio.exp(), advantage, logprobs, settings.cap)
        if settings.surrogate == "sequence":
            log_ratio = completion_means(log_ratio, batch)
        return clipped_loss(log_ratio.exp(), advantage, settings.clip_low, settings.clip_high)

    def counts(self, batch: Batch) -> dict[str, float]:
        divisor = float(batch.extras["divisor"][batch.weights > 0].sum(dtype=torch.float64))
        if self.settings.kl_weight:
            return {"policy_loss": divisor, "kl_loss": divisor}
        return {"policy_loss": divisor}

    def terms(self, model: Model, batch: Batch, output: Output) -> dict[str, Tensor]:
        is_target = batch.weights > 0
        extras = {name: values.where(is_target, 0) for name, values in batch.extras.items()}
        logprobs = self.sampler.logprobs(model, batch, output.hidden)
        old = extras.get("old", logprobs.detach())

        losses, clipped = self.token_losses(logprobs, old, extras["advantage"], batch)
        terms = {"policy_loss": (batch.weights * losses).sum()}
        sums = {"tokens": extras["tokens"].sum(), "clipped": (clipped & is_target).sum()}
        if self.settings.kl_weight:
            ratio = (logprobs - old).exp()  # even at 1 it has a gradient, which makes the KL's own unbiased
            kl = ratio * kl_estimate(logprobs, extras["reference"])
            terms["kl_loss"] = self.settings.kl_weight * (batch.weights * kl).sum()
            sums["kl"] = kl.sum()
        return terms | reported(sums, largest={"logprob_gap": (old - extras["drawn"]).abs().max()})

    def describe(self, reported: Mapping[str, float]) -> dict[str, Any]:
        tokens = reported["tokens"] or 1
        means = {name: reported[name] / tokens for name in ("clipped", "kl") if name in reported}
        return {**means, "logprob_gap": reported["logprob_gap"]}

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        return evaluation_figures(sums)
