"""Choosing experts, and balancing them by quantiles. B rows, T slots, E experts, K choices, G groups of rows.

An expert's threshold is the score, measured from each token's cut-off, that just its fair share of tokens would pass.
The next step's bias cancels the differences between thresholds. No loss pushes the router, and no token is dropped.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.models.moe.config import MoeModelSettings
from treadle.models.parameters import Init, Role, Spec, declare
from treadle.ops.experts import NONE, exact_product


class Routing(NamedTuple):
    scores: Tensor
    """[B, T, E], without the bias."""
    choices: Tensor
    """[B, T, K], the best first; NONE at padding."""
    weights: Tensor
    """[B, T, K]"""
    cutoffs: Tensor
    """[B, T, 1] the best biased score that was not chosen."""


class Router(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, config: MoeModelSettings, init: Init) -> None:
        super().__init__()
        self.config = config
        declare(self, "weight", (config.num_experts, config.hidden_size), Spec(Role.GATE, init))
        self.register_buffer("bias", torch.empty(config.num_experts, device="meta"))

    def forward(self, x: Tensor, real: Tensor) -> Routing:
        """x [B, T, D], real [B, T]. In fp32 throughout: in bf16, near ties would be ties."""
        scores = exact_product(x, self.weight)  # [B, T, E]
        remaining = scores.detach() + self.bias  # the bias takes part only in the choice
        best = []
        for _ in range(self.config.num_experts_per_tok):  # as quick as topk, which may break ties either way
            expert = remaining.max(-1, keepdim=True).indices
            remaining.scatter_(-1, expert, -torch.inf)
            best.append(expert)
        choices = torch.cat(best, -1)  # [B, T, K]
        gates = scores.gather(-1, choices).sigmoid()
        weights = self.config.routing_sum * gates / (gates.sum(-1, keepdim=True) + 1e-9)
        cutoffs = remaining.amax(-1, keepdim=True)
        return Routing(scores, choices.where(real[..., None], NONE), weights, cutoffs)

    @torch.no_grad()
    def sums(self, routing: Routing, copies: Tensor) -> dict[str, Tensor]:
        """What `rebalance` needs, over a microbatch. `copies` [B, T] says how many tokens each slot stands for."""
        choices = routing.choices.flatten()
        counts = choices.new_zeros(self.config.num_experts)
        visits = copies[..., None].expand_as(routing.choices).flatten().long()
        counts.scatter_add_(0, choices.relu(), visits)  # padding adds 0 to the first expert
        probabilities = (routing.scores.softmax(-1) * copies[..., None]).sum((0, 1))
        sums = {"counts": counts, "probabilities": probabilities, "z": squared_logsumexp(routing.scores, copies)}
        if not self.config.freeze_bias:
            sums["thresholds"] = self._thresholds(routing, copies.bool())
        return sums

    def _thresholds(self, routing: Routing, real: Tensor) -> Tensor:
        """[E] the sum of the groups' thresholds, each times its number of tokens."""
        experts = self.config.num_experts
        chosen = self.config.num_experts_per_tok
        slots = self.config.qb_group_rows * real.shape[1]
        margins = (routing.scores - routing.cutoffs).where(real[..., None], -torch.inf)
        margins = margins.view(-1, slots, experts).mT.contiguous()  # [G, E, a group's slots]
        largest = margins.topk(max(1, slots * chosen // experts)).values  # [G, E, a full group's share]
        tokens = real.reshape(-1, 1, slots).sum(-1, keepdim=True)  # [G, 1, 1]
        shares = (tokens * chosen // experts).clamp(min=1)
        thresholds = largest.take_along_dim(shares - 1, -1)  # [G, E, 1]
        return (thresholds * tokens).where(tokens > 0, 0).sum(0)[:, 0]

    def rebalance(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        """Set the bias from a whole step's sums. Returns figures to log; none if the step had no token."""
        counts = sums["counts"].double()
        chosen = self.config.num_experts_per_tok
        tokens = counts.sum() / chosen
        shares = counts / counts.sum()
        if not tokens:
            return {}
        if not self.config.freeze_bias:
            thresholds = sums["thresholds"] / tokens
            self.bias.copy_(thresholds.mean() - thresholds)
        figures = {
            "entropy": -shares @ (shares + 1e-6).log(),
            "balance": len(counts) * chosen * shares @ sums["probabilities"].double() / tokens,
            "z": sums["z"] / tokens,
            "busiest": counts.max() / counts.mean(),
            "idle": (counts == 0).sum(),
            "bias_range": self.bias.max() - self.bias.min(),
        }
        return {name: figure.item() for name, figure in figures.items()} | {"counts": counts.long().tolist()}


def squared_logsumexp(scores: Tensor, copies: Tensor) -> Tensor:
    """The router's z-loss, summed over real tokens."""
    return (scores.logsumexp(-1).square() * copies).sum()
