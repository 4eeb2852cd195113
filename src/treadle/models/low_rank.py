"""A low-rank change to a matrix (LoRA, Hu et al. 2021), under PEFT's names."""

import torch.nn.functional as F
from torch import Tensor, nn

from treadle.models.parameters import Linear, Role, constant, uniform


class LowRank(nn.Module):
    """x -> scale * B A x. B starts at zero, so at first it changes nothing."""

    def __init__(self, inputs: int, outputs: int, rank: int, scale: float = 1.0, dropout: float = 0.0) -> None:
        super().__init__()
        self.lora_A = Linear(inputs, rank, uniform(inputs**-0.5), Role.ADAPTER)
        self.lora_B = Linear(rank, outputs, constant(0), Role.ADAPTER)
        self.scale, self.dropout = scale, dropout

    def forward(self, x: Tensor) -> Tensor:
        return self.lora_B(self.lora_A(F.dropout(x, self.dropout, self.training)) * self.scale)
