"""The last step of exclusive self-attention: removing what lies along a token's own value, and gating the rest."""

import torch
from torch import Tensor

from treadle.ops.cpu.fused import GatedRejection
from treadle.ops.layers import by_kernel


def gated_rejection(x: Tensor, direction: Tensor, gates: Tensor, eps: float) -> Tensor:
    """x [..., R, E] without its part along direction [..., 1, E], times gates [..., R, 1]."""
    if by_kernel(x) and x.dtype == direction.dtype:
        return GatedRejection.apply(x, direction, gates, eps)
    dot = (x * direction).sum(-1, keepdim=True)
    squared_norm = (direction * direction).sum(-1, keepdim=True)
    along = dot / (squared_norm + eps)
    return torch.addcmul(x, direction, -along) * gates
