"""`quick` with another MLP in each block: squared ReLU in place of SwiGLU, at the same size.

python examples/own_block.py data=book.txt out=runs/own-block
torchrun --nproc-per-node 2 examples/own_block.py data=book.txt out=runs/own-block layout.shard=2
"""

import sys
from dataclasses import replace

import torch

import treadle


class SquaredRelu(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # These layers take their values from the seed and their names, so every layout starts alike.
        self.widen = treadle.Linear(width, 3 * width, treadle.normal(width**-0.5))
        self.narrow = treadle.Linear(3 * width, width, treadle.normal(0.002))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.narrow(self.widen(x).relu().square())


class OwnDecoder(treadle.Decoder):
    def __init__(self, config: treadle.DecoderSettings) -> None:
        super().__init__(config)
        for block in self.blocks():
            block.mlp = SquaredRelu(config.hidden_size)

    # Save the weights as they are. Decoder would describe them to transformers as a Llama, which they no longer are.
    write, write_config = treadle.Model.write, treadle.Model.write_config


def build(**settings: object) -> treadle.Job:
    job = treadle.build("quick", **settings)
    # The mark keeps this run from resuming a plain one, and gives `treadle compare` a column.
    return replace(job, model=OwnDecoder(job.model.config), fingerprints={**job.fingerprints, "mlp": "relu2"})


if __name__ == "__main__":
    treadle.train(build(**dict(word.split("=", 1) for word in sys.argv[1:])))
