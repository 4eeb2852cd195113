"""`quick` with another MLP in each block: squared ReLU in place of SwiGLU.

treadle train examples/own_block.py --data book.txt --expansion 4
"""

from dataclasses import dataclass

import torch

import treadle

RECIPE = "quick"


@dataclass(frozen=True, kw_only=True)
class Settings(treadle.QuickSettings):
    expansion: int = 3
    """The MLP's width, as a multiple of the model's. At 3 it costs what SwiGLU does."""


class SquaredRelu(torch.nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.widen = treadle.Linear(width, inner, treadle.normal(width**-0.5))
        self.narrow = treadle.Linear(inner, width, treadle.normal(0.002))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.narrow(self.widen(x).relu().square())


def build(settings: Settings) -> treadle.Job:
    job = treadle.build(settings)
    width = job.model.config.hidden_size
    for block in job.model.blocks():
        block.mlp = SquaredRelu(width, settings.expansion * width)
    job.model.stateless = True  # a forward pass changes nothing on the model, so a CPU may run several at once
    return job
