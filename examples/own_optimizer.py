"""`quick` with Lion (Chen et al. 2023) for the hidden matrices, and PyTorch's NAdam for the rest.

treadle train examples/own_optimizer.py --data book.txt
"""

from dataclasses import dataclass, replace

import torch

import treadle

RECIPE = "quick"
DEFAULT_OPTIM = treadle.OptimSettings(name="adamw", lr=0.001, adam_lr=0.01, beta2=0.99)


@dataclass(frozen=True, kw_only=True)
class Settings(treadle.QuickSettings):
    optim: treadle.OptimSettings = DEFAULT_OPTIM


class Lion(treadle.Rule):
    slots = ("momentum",)  # each parameter's state, which starts at zero and is saved and sharded with it

    def update(self, weights: list, grads: list, state: list[list], lr: float, t: int) -> None:
        (momenta,) = state
        for weight, grad, momentum in zip(weights, grads, momenta, strict=True):
            direction = momentum.lerp(grad, 1 - self.settings.beta1).sign()
            weight.mul_(1 - lr * self.decay).sub_(direction, alpha=lr)
            momentum.lerp_(grad, 1 - self.settings.beta2)


def build(settings: Settings) -> treadle.Job:
    job = treadle.build(settings)
    optim = job.settings.optim
    optimizer = job.optimizer.using(treadle.TorchRule(torch.optim.NAdam))
    optimizer = optimizer.using(Lion(optim, optim.weight_decay), treadle.Role.MATRIX)
    return replace(job, optimizer=optimizer)
