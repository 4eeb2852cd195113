"""For a CPU without the kernels: backward passes from PyTorch's operators, in fewer passes than autograd's."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from treadle.ops.cpu.heap import fresh


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        scale = mean_square.add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        normed = torch.mul(x, scale, out=fresh(*x.shape, like=x))
        return normed if weight is None else normed.mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        width = x.shape[-1]
        grad = grad.contiguous()
        # LayerNorm has a fused kernel. With a mean of 0 it differs only by centring the gradient, which is undone.
        mean = torch.zeros_like(scale)
        wanted = [True, ctx.needs_input_grad[1], False]  # the gradients of x, the weight and the bias
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, [width], mean, scale, weight, None, wanted
        )
        centre = grad.sum(-1, keepdim=True) if weight is None else (grad @ weight)[..., None]
        grad_x.add_(centre.mul_(scale), alpha=1 / width)
        return grad_x, grad_weight, None


class Rotate(Function):
    """The gradient of a rotation is the rotation back, so nothing large is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.cos = cos
        ctx.sin = sin
        return rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return rotated(grad, ctx.cos, ctx.sin, sign=-1), None, None


def rotated(x: Tensor, cos: Tensor, sin: Tensor, sign: int = 1) -> Tensor:
    """Written straight into the result, with no temporaries. A `sign` of -1 rotates back."""
    pairs = cos.shape[-1]
    sizes = [pairs, pairs, x.shape[-1] - 2 * pairs]
    result = fresh(*x.shape, like=x)
    a, b, rest = x.split_with_sizes(sizes, dim=-1)
    new_a, new_b, new_rest = result.split_with_sizes(sizes, dim=-1)
    torch.mul(a, cos, out=new_a).addcmul_(b, sin, value=-sign)
    torch.mul(b, cos, out=new_b).addcmul_(a, sin, value=sign)
    new_rest.copy_(rest)
    return result
