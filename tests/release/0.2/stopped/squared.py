import torch

import treadle

RECIPE = "dense-tiny"


class SquaredRelu(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.widen = treadle.Linear(width, 2 * width, treadle.normal(0.3))
        self.narrow = treadle.Linear(2 * width, width, treadle.normal(0.3))

    def forward(self, x):
        return self.narrow(self.widen(x).relu().square())


def build(settings):
    job = treadle.build(settings)
    for block in job.model.blocks():
        block.mlp = SquaredRelu(job.model.config.hidden_size)
    return job
