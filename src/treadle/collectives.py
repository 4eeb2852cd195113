"""Whole-tensor answers about tensors that may be spread over ranks. In one process each is the plain operation."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if ranks() > 1:
        dist.barrier()


def from_first_rank(value: object) -> object:
    """Rank 0's value, on every rank."""
    box = [value]
    if ranks() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def add_up(values: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
    """Each value summed over ranks, in float64 on the host, by one collective. All ranks bring the same keys."""
    tensors = {name: torch.as_tensor(value, dtype=torch.float64, device="cpu") for name, value in values.items()}
    if ranks() == 1 or not tensors:
        return tensors
    names = sorted(tensors)
    flat = torch.cat([tensors[name].flatten() for name in names])
    dist.all_reduce(flat)
    parts = flat.split([tensors[name].numel() for name in names])
    return {name: part.view_as(tensors[name]) for name, part in zip(names, parts, strict=True)}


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
