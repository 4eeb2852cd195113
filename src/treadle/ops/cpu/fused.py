"""The operators of c/layers.c, for autograd. Values are in fp32 or bf16; gains, angles and statistics are in fp32."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from treadle.ops.cpu.compiled import call, first_order
from treadle.ops.cpu.heap import fresh

NORM_BLOCK_ROWS = 64


def _like(x: Tensor) -> Tensor:
    return fresh(*x.shape, like=x)


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        x = x.contiguous()
        width = x.shape[-1]
        gains = _floats(width).fill_(1) if weight is None else weight.float().expand(width).contiguous()
        y = _like(x)
        scales = _floats(x.numel() // width)
        call("rms_norm", x.dtype, len(scales), width, x, gains, float(eps), y, scales)
        ctx.save_for_backward(x, gains, scales)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, gains, scales = ctx.saved_tensors
        rows, width = len(scales), len(gains)
        grad_x = _like(x)
        by_block = _floats(math.ceil(rows / NORM_BLOCK_ROWS), width)
        tensors = (x, gains, scales, grad.contiguous(), grad_x, by_block)
        call("rms_norm_backward", x.dtype, rows, width, NORM_BLOCK_ROWS, *tensors)
        return grad_x, by_block.sum(0) if ctx.needs_input_grad[1] else None, None


class Rotate(Function):
    """The gradient of a rotation is the rotation back, so nothing large is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x [B, T, H, E]; cos, sin [B or 1, T, 1, P]"""
        shape = (*x.shape[:2], 1, cos.shape[-1])
        ctx.cos = cos.float().expand(shape).contiguous()
        ctx.sin = sin.float().expand(shape).contiguous()
        return _rotated(x, ctx.cos, ctx.sin, sign=1.0)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rotated(grad, ctx.cos, ctx.sin, sign=-1.0), None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    _, _, heads, head_size = x.shape
    pairs = cos.shape[-1]
    assert 2 * pairs <= head_size
    rows = _rows(x.flatten(2))
    y = _like(x)
    call("rotate", x.dtype, len(rows), heads, head_size, pairs, rows, rows.stride(0), cos, sin, sign, y)
    return y


def _rows(x: Tensor) -> Tensor:
    """[..., D] -> [N, D], whose rows are contiguous. They may lie apart, as do the parts of a joined projection."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


class Swiglu(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gates, ups = _rows(gate), _rows(up)
        ctx.save_for_backward(gates, ups)
        return swiglu(gates, ups).view(gate.shape).detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        grad_gate, grad_up, _ = swiglu_backward(grad, *ctx.saved_tensors)
        return grad_gate.view(grad.shape), grad_up.view(grad.shape)


def swiglu(gate: Tensor, up: Tensor, factors: Tensor | None = None) -> Tensor:
    """silu(gate) * up [N, I], each row times its factor [N]."""
    y = _like(gate)
    call("swiglu", gate.dtype, *gate.shape, *_strided_alike(gate, up), factors, y)
    return y


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, factors: Tensor | None = None) -> tuple[Tensor, ...]:
    """The gradients of gate, up and the factors."""
    grads = (_like(gate), _like(gate), _floats(len(gate)))
    call("swiglu_backward", gate.dtype, *gate.shape, *_strided_alike(gate, up), factors, grad.contiguous(), *grads)
    return grads


def _strided_alike(gate: Tensor, up: Tensor) -> tuple[int, Tensor, Tensor]:
    if gate.stride() != up.stride() or gate.stride(1) != 1:
        return gate.shape[1], gate.contiguous(), up.contiguous()
    return gate.stride(0), gate, up


class SigmoidGate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        """x, in fp32, times sigmoid(gate), which has its shape."""
        x, gate = x.contiguous(), gate.contiguous()
        y = _like(x)
        call("sigmoid_gate", gate.dtype, x.numel(), x, gate, y)
        ctx.save_for_backward(x, gate)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, gate = ctx.saved_tensors
        grads = (_like(x), _like(gate))
        call("sigmoid_gate_backward", gate.dtype, x.numel(), x, gate, grad.contiguous(), *grads)
        return grads


class GatedRejection(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, direction: Tensor, gates: Tensor, eps: float) -> Tensor:
        """x [..., R, E]; direction [..., 1, E]; gates [..., R, 1]"""
        *outer, repeats, size = x.shape
        assert direction.shape == (*outer, 1, size) and gates.shape == (*outer, repeats, 1)
        ctx.sizes = (math.prod(outer), repeats, size)
        ctx.eps = float(eps)
        inputs = (x.contiguous(), direction.contiguous(), gates.float().contiguous())
        y = _like(x)
        call("gated_rejection", x.dtype, *ctx.sizes, *inputs, ctx.eps, y)
        ctx.save_for_backward(*inputs)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [_like(tensor) for tensor in inputs]
        call("gated_rejection_backward", grad.dtype, *ctx.sizes, *inputs, ctx.eps, grad.contiguous(), *grads)
        return *grads, None


def softmax_loss(logits: Tensor, targets: Tensor, weights: Tensor | None, z_weight: float) -> tuple[Tensor, Tensor]:
    """logits [n, V], targets [n] -> each row's logsumexp and its target's logit, both [n].

    Given weights [n], the logits become the gradient of weights * (cross-entropy + z_weight * logsumexp^2).
    """
    rows, vocabulary = logits.shape
    assert logits.is_contiguous() and targets.shape == (rows,)
    if rows and not 0 <= int(targets.min()) <= int(targets.max()) < vocabulary:
        raise IndexError(f"A target lies outside the vocabulary of {vocabulary}.")
    if weights is not None:
        weights = weights.float().expand(rows).contiguous()
    results = (_floats(rows), _floats(rows))
    inputs = (logits, targets.long().contiguous(), weights, float(z_weight))
    if call("cross_entropy", logits.dtype, rows, vocabulary, *inputs, *results):
        raise MemoryError
    return results
