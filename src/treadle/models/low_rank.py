"""Attaching LoRA (Hu et al. 2021) to a linear layer, for adapters and writers alike. The factors have PEFT's names."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from treadle.models.parameters import AdoptedLinear, Linear, Role, constant, uniform


class LowRank(nn.Module):
    """x -> scale * B A x. B starts at zero, so at first it changes nothing."""

    def __init__(self, inputs: int, outputs: int, rank: int, scale: float) -> None:
        super().__init__()
        self.lora_A = Linear(inputs, rank, uniform(inputs**-0.5), Role.ADAPTER)
        self.lora_B = Linear(rank, outputs, constant(0), Role.ADAPTER)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return self.lora_B(self.lora_A(x) * self.scale)


def attach_lora(layer: Any, name: str, rank: int, alpha: float) -> LowRank:
    """Give a linear layer a `LowRank` as its child `name`, whose output is added to the layer's.

    A hook adds it. A wrapper around the layer would rename the layer's own tensors.
    """
    if is_transposed(layer):
        inputs, outputs = layer.weight.shape
    else:
        outputs, inputs = layer.weight.shape
    low_rank = LowRank(inputs, outputs, rank, alpha / rank)
    layer.add_module(name, low_rank)
    layer.register_forward_hook(partial(_add_low_rank, name))
    return low_rank


def is_linear(layer: nn.Module) -> bool:
    """Whether it does nothing but multiply by its matrix and add its bias."""
    return type(layer) in (Linear, AdoptedLinear, nn.Linear) or is_transposed(layer)


def is_transposed(layer: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer whose matrix is [in, out]."""
    return type(layer).__name__ == "Conv1D"


def _add_low_rank(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + getattr(layer, name)(inputs[0])
