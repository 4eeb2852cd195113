"""Projections and embeddings on a CPU. N tokens, K inputs."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from treadle.ops.cpu.casts import joined_cast
from treadle.ops.cpu.compiled import first_order
from treadle.ops.cpu.gradients import hand_over, trained
from treadle.ops.cpu.product import accumulate, product, weight_gradient


class Projections(Function):
    """x [..., K] @ weight.T for several weights, with products in `dtype`.

    Weights that must be cast are joined into one matrix. Others stay where they lie, as a copy would cost more than
    the larger product saves. Either way x is cast and stored once, and its gradient is summed within the products.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        rows = x.reshape(-1, x.shape[-1]).to(dtype)  # [N, K]
        ctx.sizes = [len(weight) for weight in weights]
        ctx.joined = any(weight.dtype != dtype for weight in weights)
        ctx.trained = [trained(weight) for weight in weights]
        if ctx.joined:
            matrix = joined_cast(weights, dtype)
            outputs = product(rows, matrix.T).split(ctx.sizes, dim=1)
            ctx.save_for_backward(rows, matrix)
        else:
            outputs = tuple(product(rows, weight.T) for weight in weights)
            ctx.save_for_backward(rows, *weights)
        # Detached, or autograd would take them for views and forbid changing them in place.
        return tuple(output.view(*x.shape[:-1], output.shape[1]).detach() for output in outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, *matrices = ctx.saved_tensors
        grads = [grad.reshape(len(rows), grad.shape[-1]) for grad in output_grads]
        if ctx.joined and len(grads) > 1:
            grads = [torch.cat(grads, dim=1)]

        grad_x = None
        if ctx.needs_input_grad[0]:
            for grad, matrix in zip(grads, matrices, strict=True):
                grad_x = product(grad, matrix, add_to=grad_x)
            grad_x = grad_x.view(*output_grads[0].shape[:-1], rows.shape[1])  # type: ignore[union-attr]

        wanted = ctx.needs_input_grad[2:]
        if ctx.joined and any(wanted):
            parts = weight_gradient(grads[0], rows).split(ctx.sizes)
            gradients = [partial(accumulate, part) for part in parts]
        else:
            gradients = [partial(weight_gradient, grad, rows) for grad in grads]
        grad_weights: list[Tensor | None] = [None] * len(wanted)
        for index, is_wanted in enumerate(wanted):
            if is_wanted:
                grad_weights[index] = hand_over(ctx.trained[index], gradients[index])
        return grad_x, None, *grad_weights


class Lookup(Function):
    """Adds to only the rows that were read, where PyTorch makes a gradient as large as the table each time."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        ctx.trained = trained(table)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
        (ids,) = ctx.saved_tensors

        def gradient(total: Tensor | None) -> Tensor:
            if total is None:
                total = grad.new_zeros(ctx.shape)
            return total.index_add_(0, ids.flatten(), grad.reshape(-1, grad.shape[-1]))

        return None, hand_over(ctx.trained, gradient)
