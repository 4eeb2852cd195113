"""Whole-tensor answers about tensors that may be spread over ranks. In one process each is the plain operation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.errors import TreadleError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def on_first_rank(action: Callable[[], T]) -> T:
    """Rank 0 acts while the others wait. All get its result, or its error, so none is left waiting."""
    if ranks() == 1:
        return action()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = action()
        except (TreadleError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, device=torch.device("cpu"))
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def add_up(values: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
    """Each value summed over ranks, in float64 on the host, by one collective. All ranks bring the same keys."""
    tensors = {name: _on_host(value) for name, value in values.items()}
    if ranks() == 1 or not tensors:
        return tensors
    names = sorted(tensors)
    flat = torch.cat([tensors[name].flatten() for name in names])
    dist.all_reduce(flat)
    parts = flat.split([tensors[name].numel() for name in names])
    return {name: part.view_as(tensors[name]) for name, part in zip(names, parts, strict=True)}


def _on_host(value: Tensor | float) -> Tensor:
    return value.cpu().double() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def vector_norms(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """L2 norms of the whole tensor over `axes`, shaped to broadcast against `local(tensor)`."""
    return torch.linalg.vector_norm(tensor, dim=axes, keepdim=True)


def squared_norms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The squared L2 norm of each whole tensor, on every rank."""
    if not tensors:
        return {}
    return dict(zip(tensors, torch.stack(torch._foreach_norm(list(tensors.values()))).square(), strict=True))


def map_matrices(function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Apply `function`, [N, rows, columns] -> the same, to every whole matrix in tensors of one shape."""
    stacked = torch.stack(list(tensors))
    return list(function(stacked.flatten(0, -3)).view_as(stacked))


def totals(measure: Callable[[Tensor], Tensor], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An additive measure, such as a histogram, of each whole tensor, on every rank."""
    return {name: measure(tensor) for name, tensor in tensors.items()}
