"""The small operators between the large ones: projections, norms, rotations and gates.

An accelerator gets the plain definitions, which the compiler fuses. A CPU gets the hand-written paths of cpu/layers.py.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.cpu.gradients import Gradients, collector
from treadle.ops.cpu.layers import DirectEmbedding, DirectLinear, RmsNorm, Rotate, rotated
from treadle.ops.twins import slow

DIRECT_VALUES = 2**15
"""For a smaller weight, a backward pass in Python costs more than the pass that it saves."""


def at_least_fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def product_dtype(x: Tensor) -> torch.dtype:
    """What autocast would make of x in a matrix product, for operators that it does not cover."""
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def by_hand(x: Tensor) -> bool:
    """Whether to take a hand-written CPU path."""
    if slow() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return x.is_cpu and x.dtype in (torch.float32, torch.float64)


def collector_of(weight: Tensor) -> Gradients | None:
    """Where an operator may add this weight's gradient itself. None if it must go through autograd."""
    if by_hand(weight) and torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf:
        return collector.get()
    return None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    gradients = collector_of(weight) if weight.numel() >= DIRECT_VALUES else None
    if gradients is None:
        return F.linear(x, weight, bias)
    y = DirectLinear.apply(x, weight, gradients)
    return y if bias is None else y + bias


def embed(ids: Tensor, table: Tensor) -> Tensor:
    gradients = collector_of(table)
    if gradients is None:
        return F.embedding(ids, table)
    return DirectEmbedding.apply(ids, table, gradients)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x^2) + eps) over the last axis, with the statistics in fp32."""
    same_dtype = weight is None or weight.dtype == x.dtype
    if by_hand(x) and torch.is_grad_enabled() and same_dtype:
        return RmsNorm.apply(x.contiguous(), weight, eps)
    x_fp32 = at_least_fp32(x)
    scale = torch.rsqrt(x_fp32.square().mean(-1, keepdim=True) + eps)
    normed = (x_fp32 * scale).to(x.dtype)
    return normed if weight is None else normed * weight


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class Rotation:
    """Rotary angles for a batch: made once in a forward pass and shared by the layers."""

    def __init__(self, positions: Tensor, frequencies: Tensor) -> None:
        """positions [B, T], frequencies [P]. Channels j and j + P turn together; those from 2P on stay."""
        angles = positions[..., None, None].float() * frequencies.float()  # [B, T, 1, P]
        self.cos = angles.cos()
        self.sin = angles.sin()


def rotary_frequencies(pairs: int, theta: float, device: torch.device) -> Tensor:
    return 1.0 / theta ** (torch.arange(pairs, device=device).float() / pairs)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """x [B, T, H, E]: each pair (a, b) becomes (a cos - b sin, b cos + a sin)."""
    cos, sin = rotation.cos, rotation.sin
    if by_hand(x):
        if torch.is_grad_enabled():
            return Rotate.apply(x, cos, sin)
        return rotated(x, cos, sin)
    pairs = cos.shape[-1]
    a, b, rest = x.split_with_sizes([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)
