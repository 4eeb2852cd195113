"""The last step of exclusive self-attention: removing what lies along a token's own value, and gating the rest."""

import torch
from torch import Tensor


def gated_rejection(x: Tensor, direction: Tensor, gates: Tensor, eps: float) -> Tensor:
    """x [..., R, E] without its part along direction [..., 1, E], times gates [..., R, 1]."""
    dot = (x * direction).sum(-1, keepdim=True)
    squared_norm = (direction * direction).sum(-1, keepdim=True)
    along = dot / (squared_norm + eps)
    return torch.addcmul(x, direction, -along) * gates
