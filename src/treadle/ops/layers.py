"""The small operators between the large ones: projections, norms, rotations and gates.

An accelerator gets the plain definitions, which the compiler fuses. A CPU gets hand-written backward passes that make
fewer passes over memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from treadle.ops.cpu.gradients import Gradients, collector
from treadle.ops.cpu.heap import fresh
from treadle.ops.twins import slow

DIRECT_VALUES = 2**15
"""For a smaller weight, a backward pass in Python costs more than the pass that it saves."""


def at_least_fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def product_dtype(x: Tensor) -> torch.dtype:
    """What autocast would make of x in a matrix product, for operators that it does not cover."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def by_hand(x: Tensor) -> bool:
    """Whether to take a hand-written CPU path."""
    plain = slow() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
    return not plain and x.is_cpu and x.dtype in (torch.float32, torch.float64)


def collector_of(weight: Tensor) -> Gradients | None:
    """Where an operator may add this weight's gradient itself."""
    direct = by_hand(weight) and torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf
    return collector.get() if direct else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.numel() < DIRECT_VALUES or (gradients := collector_of(weight)) is None:
        return F.linear(x, weight, bias)
    y = _Linear.apply(x, weight, gradients)
    return y if bias is None else y + bias


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gradients: Gradients) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.gradients = weight, gradients
        return _product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (x,), weight = ctx.saved_tensors, ctx.weight
        ctx.gradients.add_product(weight, grad.reshape(-1, len(weight)).T, x.reshape(-1, x.shape[-1]))
        return _product(grad, weight) if ctx.needs_input_grad[0] else None, None, None


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.matmul(x, matrix, out=fresh(*x.shape[:-1], matrix.shape[1], like=x))


def embed(ids: Tensor, table: Tensor) -> Tensor:
    gradients = collector_of(table)
    return F.embedding(ids, table) if gradients is None else _Embed.apply(ids, table, gradients)


class _Embed(Function):
    """Touches only the rows that were read, where PyTorch makes a gradient as large as the table each time."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, gradients: Gradients) -> Tensor:
        ctx.ids, ctx.table, ctx.sums = ids, table, gradients.sums
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        if ctx.table not in ctx.sums:
            ctx.sums[ctx.table] = torch.zeros_like(ctx.table)
        ctx.sums[ctx.table].index_add_(0, ctx.ids.flatten(), grad.reshape(-1, grad.shape[-1]))
        return None, None, None


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """gain * x / sqrt(mean(x^2) + eps) over the last axis, with the statistics in fp32."""
    if by_hand(x) and torch.is_grad_enabled() and (gain is None or gain.dtype == x.dtype):
        return _RmsNorm.apply(x.contiguous(), gain, eps)
    wide = at_least_fp32(x)
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    return normed if gain is None else normed * gain


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        normed = torch.mul(x, scale, out=fresh(*x.shape, like=x))
        return normed if gain is None else normed.mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, gain, scale = ctx.saved_tensors
        width, grad = x.shape[-1], grad.contiguous()
        # LayerNorm has a fused kernel. With a mean of 0 it differs only by centring the gradient, which is undone.
        grad_x, grad_gain, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, [width], torch.zeros_like(scale), scale, gain, None, [True, ctx.needs_input_grad[1], False]
        )
        centre = grad.sum(-1, keepdim=True) if gain is None else (grad @ gain)[..., None]
        return grad_x.add_(centre.mul_(scale), alpha=1 / width), grad_gain, None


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
    if by_hand(x):
        return _Rotate.apply(x, cos, sin) if torch.is_grad_enabled() else _turned(x, cos, sin, 1)
    a, b, rest = _halves(x, cos.shape[-1])
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


class _Rotate(Function):
    """The gradient of a rotation is the rotation back, so nothing large is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _turned(grad, *ctx.angles, sign=-1), None, None  # type: ignore[misc]


def _turned(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    turned = fresh(*x.shape, like=x)
    (a, b, rest), (new_a, new_b, new_rest) = _halves(x, cos.shape[-1]), _halves(turned, cos.shape[-1])
    torch.mul(a, cos, out=new_a).addcmul_(b, sin, value=-sign)
    torch.mul(b, cos, out=new_b).addcmul_(a, sin, value=sign)
    new_rest.copy_(rest)
    return turned


def _halves(x: Tensor, pairs: int) -> tuple[Tensor, ...]:
    return x.split_with_sizes([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
