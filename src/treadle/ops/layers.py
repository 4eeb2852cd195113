"""The small operators between the large ones: projections, norms, rotations and gates."""

import torch
import torch.nn.functional as F
from torch import Tensor


def at_least_fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def embed(ids: Tensor, table: Tensor) -> Tensor:
    return F.embedding(ids, table)


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """gain * x / sqrt(mean(x^2) + eps) over the last axis, with the statistics in fp32."""
    wide = at_least_fp32(x)
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    return normed if gain is None else normed * gain


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class Rotation:
    """Rotary angles for a batch: made once in a forward pass and shared by the layers."""

    def __init__(self, positions: Tensor, frequencies: Tensor) -> None:
        """positions [B, T], frequencies [P]. Channels j and j + P turn together; those from 2P on stay."""
        angles = positions[..., None, None].float() * frequencies.float()  # [B, T, 1, P]
        self.cos, self.sin = angles.cos(), angles.sin()


def rotary_frequencies(pairs: int, theta: float, device: torch.device) -> Tensor:
    return 1.0 / theta ** (torch.arange(pairs, device=device).float() / pairs)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """x [B, T, H, E]: each pair (a, b) becomes (a cos - b sin, b cos + a sin)."""
    cos, sin = rotation.cos, rotation.sin
    pairs = cos.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)
