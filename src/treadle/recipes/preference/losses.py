"""Each loss for one pair, or for one labelled reply. Every tensor is [N], with a value for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class Reply(NamedTuple):
    """What a loss may know of a reply."""

    logp: Tensor
    """The sum of its tokens' log-probabilities under the policy. 0 under a reward model."""
    reference_logp: Tensor
    """The same under the reference model. 0 if the loss has none."""
    length: Tensor
    """Its tokens, with the end marker."""
    score: Tensor
    """A reward model's score. 0 under a policy."""
    margin: Tensor
    """That of its record, or 0."""

    @property
    def log_ratio(self) -> Tensor:
        return self.logp - self.reference_logp

    @property
    def mean_logp(self) -> Tensor:
        return self.logp / self.length

    def every_other(self, first: int) -> "Reply":
        return Reply(*(values[first::2] for values in self))


PairLoss = Callable[[Reply, Reply, Any], Tensor]
"""From the chosen replies, the rejected ones and the run's settings to each pair's loss."""


def dpo(chosen: Reply, rejected: Reply, settings: Any) -> Tensor:
    """Rafailov et al. 2023."""
    return -logsigmoid(settings.beta * (chosen.log_ratio - rejected.log_ratio))


def dpo_norm(chosen: Reply, rejected: Reply, settings: Any) -> Tensor:
    """DPO with length normalisation, as in Tulu 3."""
    gap = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
    return -logsigmoid(settings.beta * gap)


def ipo(chosen: Reply, rejected: Reply, settings: Any) -> Tensor:
    """Azar et al. 2023."""
    gap = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
    return (gap - 1 / (2 * settings.beta)) ** 2


def simpo(chosen: Reply, rejected: Reply, settings: Any) -> Tensor:
    """Meng et al. 2024."""
    return -logsigmoid(settings.beta * (chosen.mean_logp - rejected.mean_logp) - settings.gamma)


def orpo(chosen: Reply, rejected: Reply, settings: Any) -> Tensor:
    """Hong et al. 2024. The objective adds its likelihood term."""
    return -settings.beta * logsigmoid(_log_odds(chosen.mean_logp) - _log_odds(rejected.mean_logp))


def _log_odds(logp: Tensor) -> Tensor:
    logp = logp.clamp(max=-1e-7)  # the odds of a certain reply are infinite
    return logp - torch.log(-torch.expm1(logp))


def bradley_terry(chosen: Reply, rejected: Reply, settings: Any) -> Tensor:
    """A reward model's loss."""
    ranking = -logsigmoid(chosen.score - rejected.score - chosen.margin)
    return ranking + settings.centre * (chosen.score + rejected.score) ** 2


def kto(reply: Reply, is_good: Tensor, z: Tensor, settings: Any) -> Tensor:
    """Ethayarajh et al. 2024. `z` estimates how far the policy has moved from the reference."""
    if_good = settings.good_weight * torch.sigmoid(settings.beta * (z - reply.log_ratio))
    if_bad = settings.bad_weight * torch.sigmoid(settings.beta * (reply.log_ratio - z))
    return torch.where(is_good, if_good, if_bad)


PAIR_LOSSES: dict[str, PairLoss] = {
    "dpo": dpo,
    "dpo-norm": dpo_norm,
    "ipo": ipo,
    "simpo": simpo,
    "orpo": orpo,
    "reward": bradley_terry,
}
