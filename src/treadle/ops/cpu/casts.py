"""The bf16 copies of weights that a CPU's products read. They are made once a step, and shared by the workers.

The weights stay in their places, as a CPU's embeddings, small experts and evaluations read them in fp32.
An accelerator, which has no such operators of treadle's own, takes `models.precision.StepCasts` instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from treadle.ops.cpu.heap import fresh

_casts: ContextVar[dict[tuple[Tensor, ...], Tensor] | None] = ContextVar("casts", default=None)


@contextmanager
def casting_once() -> Iterator[None]:
    """Within this block, no parameter may change."""
    token = _casts.set({})
    try:
        yield
    finally:
        _casts.reset(token)


def joined_cast(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The weights one below the other, in `dtype`. Joining them is free, as a cast makes a copy anyway."""
    if len(weights) == 1 and weights[0].dtype == dtype:
        return weights[0]
    casts = _casts.get()
    if casts is None or not all(isinstance(weight, torch.nn.Parameter) for weight in weights):
        return _join(weights, dtype)
    key = tuple(weights)
    if key not in casts:
        casts[key] = _join(weights, dtype)
    return casts[key]


def _join(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    sizes = [len(weight) for weight in weights]
    joined = fresh(sum(sizes), *weights[0].shape[1:], like=weights[0], dtype=dtype)
    for part, weight in zip(joined.split(sizes), weights, strict=True):
        part.copy_(weight.detach())
    return joined
