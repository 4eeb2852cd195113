"""`quick` with a second term in its loss, which draws the hidden states of neighbouring tokens together.

python examples/own_objective.py data=book.txt out=runs/own-objective
torchrun --nproc-per-node 2 examples/own_objective.py data=book.txt out=runs/own-objective layout.shard=2
"""

import sys
from dataclasses import replace

import torch

import treadle

WEIGHT = 0.1


def neighbours(batch: treadle.Batch) -> torch.Tensor:
    """[B, T - 1]: whether a slot and the next are tokens of one document."""
    return batch.real[:, 1:] & (batch.documents[:, 1:] == batch.documents[:, :-1])


class Smooth(treadle.TokenObjective):
    """A term is a sum and its divisor a count, so the result is the same however a step is split."""

    def counts(self, batch: treadle.Batch) -> dict[str, float]:
        return super().counts(batch) | {"roughness": float(neighbours(batch).sum())}

    def terms(self, model: treadle.Model, batch: treadle.Batch, output: treadle.Output) -> dict[str, torch.Tensor]:
        distances = 1 - torch.cosine_similarity(output.hidden[:, 1:], output.hidden[:, :-1], dim=-1)  # [B, T - 1]
        return super().terms(model, batch, output) | {"roughness": WEIGHT * (distances * neighbours(batch)).sum()}


def build(**settings: object) -> treadle.Job:
    job = treadle.build("quick", **settings)
    # Evaluation still measures plain cross-entropy, so the run can be ranked beside any other.
    objective = Smooth(job.tokenizer.byte_lengths)
    return replace(job, objective=objective, fingerprints={**job.fingerprints, "smooth": str(WEIGHT)})


if __name__ == "__main__":
    treadle.train(build(**dict(word.split("=", 1) for word in sys.argv[1:])))
