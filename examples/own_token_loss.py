"""`quick` with focal loss (Lin et al. 2017), which gives less weight to tokens that the model already predicts.

treadle train examples/own_token_loss.py --data book.txt --gamma 2
"""

from dataclasses import dataclass, replace

import torch

import treadle

RECIPE = "quick"


@dataclass(frozen=True, kw_only=True)
class Settings(treadle.QuickSettings):
    gamma: float = 1.0
    """0 is plain cross-entropy."""


class Focal(treadle.TokenObjective):
    """Evaluation still measures plain cross-entropy, so the run can be ranked beside any other."""

    def __init__(self, byte_lengths: torch.Tensor, gamma: float) -> None:
        super().__init__(byte_lengths)
        self.gamma = gamma

    def terms(self, model: treadle.Model, batch: treadle.Batch, output: treadle.Output) -> dict[str, torch.Tensor]:
        logprobs = treadle.token_logprobs(output.hidden, model.head(), batch.targets, batch.weights)  # [B, T]
        doubt = (1 - logprobs.exp()).clamp(min=1e-6)  # at 0, a power below 1 has no gradient
        return {"cross_entropy": -(batch.weights * doubt**self.gamma * logprobs).sum()}


def build(settings: Settings) -> treadle.Job:
    job = treadle.build(settings)
    return replace(job, objective=Focal(job.objective.byte_lengths, settings.gamma))
