"""The hand-written backward pass of ops/rejection.py. Its large temporaries share one buffer."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from treadle.ops.cpu.heap import fresh


class GatedRejection(Function):
    """gates * (x - along * direction), where along = (x . direction) / (direction . direction + eps)"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, direction: Tensor, gates: Tensor, eps: float) -> Tensor:
        squared_norm = torch.linalg.vector_norm(direction, dim=-1, keepdim=True).square_().add_(eps)
        buffer = fresh(*x.shape, like=x)
        along = torch.mul(x, direction, out=buffer).sum(-1, keepdim=True).div_(squared_norm)
        ctx.save_for_backward(x, direction, gates, squared_norm, along)
        return torch.addcmul(x, direction, -along, out=buffer).mul_(gates)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, direction, gates, squared_norm, along = ctx.saved_tensors
        buffer = grad * direction
        grad_dot_direction = buffer.sum(-1, keepdim=True)
        grad_dot_x = torch.mul(grad, x, out=buffer).sum(-1, keepdim=True)
        grad_gates = grad_dot_x - along * grad_dot_direction

        grad_dot = -gates * grad_dot_direction / squared_norm  # the gradient of x . direction
        grad_x = (grad * gates).addcmul_(direction, grad_dot)
        # grad_dot * x - along * (grad_x + grad_dot * direction)
        grad_direction = torch.addcmul(grad_x, direction, grad_dot, out=buffer)
        grad_direction.mul_(-along).addcmul_(x, grad_dot)
        return grad_x, grad_direction.sum_to_size(direction.shape), grad_gates, None
