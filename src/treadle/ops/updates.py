"""The passes that Muon, MuonH and AdamH make over the weights. M matrices, R rows, C columns.

They do little arithmetic, so their time is that of reading and writing. The compiled ones take matrices of any size.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.collectives import local, sum_over_row_shards, vector_norms
from treadle.ops import kernels
from treadle.ops.layers import at_least_fp32
from treadle.ops.twins import slow

MATRIX_AXES = (-2, -1)
SMALLEST_NORM = 1e-10


def are_compiled() -> bool:
    return kernels.current().compiled_updates and not slow()


def sphere_step(weight: Tensor, direction: Tensor, lr: float) -> None:
    """Move each matrix by `lr` times its norm, then scale it back to that norm. Both tensors are sharded alike."""
    radius = vector_norms(weight, MATRIX_AXES)
    direction_norm = vector_norms(direction, MATRIX_AXES).clamp(min=SMALLEST_NORM)
    local(weight).addcmul_(local(direction), radius / direction_norm, value=-lr)
    moved_norm = vector_norms(weight, MATRIX_AXES).clamp(min=SMALLEST_NORM)
    local(weight).mul_(radius / moved_norm)


def compiled_sphere_steps(weights: Sequence[Tensor], directions: Sequence[Tensor], lr: float) -> None:
    """`sphere_step` for weights of one shape, in two passes and one all-reduce. `directions` are this rank's parts."""
    pairs = []
    for weight, direction in zip(weights, directions, strict=True):
        # Newton-Schulz gives the direction of a tall matrix transposed, which would need graphs of its own.
        pairs.append((_matrices(local(weight)), _matrices(direction.contiguous())))
    products = torch.stack([_run(_inner_products, weight, direction) for weight, direction in pairs])
    sum_over_row_shards(products, like=weights[0])
    rate = _scalar(lr, like=products)
    for (weight, direction), own_products in zip(pairs, products, strict=True):
        _run(_move_on_sphere, weight, direction, own_products.detach(), rate)


def compiled_look_aheads(
    grads: Sequence[Tensor], buffers: Sequence[Tensor], momentum: float, share: float, dtype: torch.dtype
) -> list[Tensor]:
    """Update the momentum buffers. Returns Nesterov's look-aheads in `dtype`: `share` of buffer, the rest gradient."""
    scalars = (_scalar(momentum, like=buffers[0]), _scalar(share, like=buffers[0]))
    mixes = []
    for grad, buffer in zip(grads, buffers, strict=True):
        mix = _run(_look_ahead, _matrices(grad), _matrices(buffer), *scalars, dtype=dtype)
        mixes.append(mix.view(grad.shape))
    return mixes


def _look_ahead(grad: Tensor, buffer: Tensor, momentum: Tensor, share: Tensor, dtype: torch.dtype) -> Tensor:
    buffer.lerp_(grad, 1 - momentum)
    return grad.lerp(buffer, share).to(dtype)


def _inner_products(weight: Tensor, direction: Tensor) -> Tensor:
    """[M, R, C] twice -> [M, 3]: each matrix with itself, with its direction, and the direction with itself."""
    direction = at_least_fp32(direction)
    # By row first, so that a single large matrix still gives every part of the device some work.
    by_row = [(weight * weight).sum(2), (weight * direction).sum(2), (direction * direction).sum(2)]
    return torch.stack([sums.sum(1) for sums in by_row], dim=1)


def _move_on_sphere(weight: Tensor, direction: Tensor, products: Tensor, lr: Tensor) -> None:
    weight_square, cross, direction_square = products[:, :, None, None].unbind(1)
    radius = weight_square.sqrt()
    step = lr * radius / direction_square.sqrt().clamp(min=SMALLEST_NORM)
    # The norm after the move follows from the three products, which saves measuring it.
    moved_square = weight_square - 2 * step * cross + step * step * direction_square
    moved_norm = moved_square.clamp(min=SMALLEST_NORM**2).sqrt()
    weight.copy_((weight - step * direction) * (radius / moved_norm))


def _run(function: Callable, *tensors: Tensor, **options: torch.dtype) -> Tensor:
    """Calls the compiled `function`, with one graph for matrices of any size."""
    if tensors[0].numel() == 0:  # an empty shard would need a graph of its own
        return function(*tensors, **options)
    for tensor in tensors:
        if tensor.ndim == 3:
            kernels.axes_vary(tensor, 0, 1, 2)
        elif tensor.ndim == 2:
            kernels.axes_vary(tensor, 0)
    return kernels.compiled_operator(function)(*tensors, **options)


def _matrices(tensor: Tensor) -> Tensor:
    """[M, R, C], in the same memory. It is detached, or the compiler would make a graph for each kind of view."""
    return tensor.view(tensor.shape[:-2].numel(), *tensor.shape[-2:]).detach()


def _scalar(value: float, like: Tensor) -> Tensor:
    """A number that changes from step to step must be a tensor, or each value would be compiled anew."""
    return torch.full((), value, dtype=like.dtype, device=like.device)
