"""`quick` with a second term in its loss, which draws the hidden states of neighbouring tokens together.

treadle train examples/own_objective.py --data book.txt
"""

from dataclasses import replace

import torch

import treadle

RECIPE = "quick"
WEIGHT = 0.1


def neighbours(batch: treadle.Batch) -> torch.Tensor:
    """[B, T - 1]: whether a token and the next belong to one document, and are not padding."""
    return batch.real[:, 1:] & (batch.documents[:, 1:] == batch.documents[:, :-1])


class Smooth(treadle.TokenObjective):
    """`terms` gives sums and `counts` their divisors, so gradient accumulation cannot change the result."""

    def counts(self, batch: treadle.Batch) -> dict[str, float]:
        return super().counts(batch) | {"roughness": float(neighbours(batch).sum())}

    def terms(self, model: treadle.Model, batch: treadle.Batch, output: treadle.Output) -> dict[str, torch.Tensor]:
        distances = 1 - torch.cosine_similarity(output.hidden[:, 1:], output.hidden[:, :-1], dim=-1)  # [B, T - 1]
        return super().terms(model, batch, output) | {"roughness": WEIGHT * (distances * neighbours(batch)).sum()}


def build(settings: treadle.QuickSettings) -> treadle.Job:
    job = treadle.build(settings)
    return replace(job, objective=Smooth(job.objective.byte_lengths))
