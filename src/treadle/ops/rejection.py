"""The last step of exclusive self-attention: removing what lies along a token's own value, and gating the rest."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from treadle.ops.cpu.heap import fresh
from treadle.ops.layers import by_hand


def gated_rejection(x: Tensor, direction: Tensor, gates: Tensor, eps: float) -> Tensor:
    """x [..., R, E] without its part along direction [..., 1, E], times gates [..., R, 1]."""
    if by_hand(x):
        return _GatedRejection.apply(x, direction, gates, eps)
    along = (x * direction).sum(-1, keepdim=True) / ((direction * direction).sum(-1, keepdim=True) + eps)
    return torch.addcmul(x, direction, -along) * gates


class _GatedRejection(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, direction: Tensor, gates: Tensor, eps: float) -> Tensor:
        size = torch.linalg.vector_norm(direction, dim=-1, keepdim=True).square_().add_(eps)
        result = fresh(*x.shape, like=x)
        along = torch.mul(x, direction, out=result).sum(-1, keepdim=True).div_(size)
        ctx.save_for_backward(x, direction, gates, size, along)
        return torch.addcmul(x, direction, -along, out=result).mul_(gates)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, direction, gates, size, along = ctx.saved_tensors
        grad_direction = grad * direction
        with_direction = grad_direction.sum(-1, keepdim=True)
        grad_gates = torch.mul(grad, x, out=grad_direction).sum(-1, keepdim=True) - along * with_direction
        grad_along = -gates * with_direction / size
        grad_x = (grad * gates).addcmul_(direction, grad_along)
        torch.addcmul(grad_x, direction, grad_along, out=grad_direction).mul_(-along).addcmul_(x, grad_along)
        return grad_x, grad_direction.sum_to_size(direction.shape), grad_gates, None
