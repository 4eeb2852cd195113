"""Projections on a CPU. N tokens, K inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from treadle.ops.cpu.casts import joined_cast
from treadle.ops.cpu.compiled import first_order
from treadle.ops.cpu.product import choose_library, product, weight_gradient


class Projections(Function):
    """x [..., K] @ weight.T for several weights, with products in `dtype`.

    x is cast and stored once, and its gradient is summed within the products. Weights that must be cast for PyTorch's
    product are joined into one matrix. Otherwise the copies that joining needs cost more than it saves.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        rows = x.reshape(-1, x.shape[-1]).to(dtype)  # [N, K]
        ctx.x_dtype = x.dtype
        ctx.sizes = [len(weight) for weight in weights]
        is_cast = any(weight.dtype != dtype for weight in weights)
        ctx.joined = is_cast and choose_library(dtype, len(rows), weights[0].numel()) == "torch"
        outputs = tuple(product(rows, matrix.T) for matrix in _matrices(weights, dtype, ctx.joined))
        if ctx.joined:
            outputs = outputs[0].split(ctx.sizes, dim=1)
        if is_cast:
            ctx.weights = weights  # and not their casts, which FSDP could not free
            ctx.save_for_backward(rows)
        else:
            ctx.save_for_backward(rows, *weights)
        # Detached, or autograd would take them for views and forbid changing them in place.
        return tuple(output.view(*x.shape[:-1], output.shape[1]).detach() for output in outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, *weights = ctx.saved_tensors
        matrices = _matrices(weights or ctx.weights, rows.dtype, ctx.joined)
        grads = [grad.reshape(len(rows), grad.shape[-1]) for grad in output_grads]
        if ctx.joined and len(grads) > 1:
            grads = [torch.cat(grads, dim=1)]

        grad_x = None
        if ctx.needs_input_grad[0]:
            total = product(grads[0], matrices[0], dtype=ctx.x_dtype)
            for grad, matrix in zip(grads[1:], matrices[1:], strict=True):
                product(grad, matrix, add_to=total)
            grad_x = total.view(*output_grads[0].shape[:-1], rows.shape[1])

        wanted = ctx.needs_input_grad[2:]
        if ctx.joined and any(wanted):
            return grad_x, None, *weight_gradient(grads[0], rows).split(ctx.sizes)
        grad_weights: list[Tensor | None] = [None] * len(wanted)
        for index, is_wanted in enumerate(wanted):
            if is_wanted:
                grad_weights[index] = weight_gradient(grads[index], rows)
        return grad_x, None, *grad_weights


def _matrices(weights: Sequence[Tensor], dtype: torch.dtype, joined: bool) -> list[Tensor]:
    if joined:
        return [joined_cast(weights, dtype)]
    return [joined_cast([weight], dtype) for weight in weights]
