"""Whole-tensor answers about tensors that may be spread over ranks. In one process each is the plain operation.

A tensor is only ever sharded along its first axis: a matrix by rows, a stack of experts by expert.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import TreadleError

T = TypeVar("T")
Group: TypeAlias = "dist.ProcessGroup | None"
"""As an argument, None is all ranks."""


@dataclass(frozen=True)
class ProcessGroups:
    """What a tensor does not say about itself. None where this rank is alone."""

    stages: Group = None
    """Ranks that hold the other layers."""
    copies: Group = None
    """Ranks that hold the same rows of the matrices."""
    expert_copies: Group = None
    """Ranks that hold the same experts."""


_neighbours = ProcessGroups()


def set_groups(neighbours: ProcessGroups) -> None:
    """Called by the layout that places a model."""
    global _neighbours
    _neighbours = neighbours


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: T, group: Group = None) -> list[T]:
    """Each rank's value, on every rank."""
    if ranks() == 1:
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def on_every_rank(action: Callable[[], T], group: Group = None) -> list[T]:
    """All act, and all get every result or the first error, so none is left waiting."""
    if ranks() == 1:
        return [action()]
    outcome: Any
    try:
        outcome = action()
    except (TreadleError, OSError) as error:
        outcome = error
    outcomes = gather(outcome, group)
    for found in outcomes:
        if isinstance(found, Exception):
            raise found
    return outcomes


def on_first_rank(action: Callable[[], T], group: Group = None) -> T:
    """Rank 0 acts while the others wait. All get its result, or its error."""
    return on_every_rank(action if rank() == 0 else lambda: None, group)[0]  # type: ignore[return-value]


def add_up(values: Mapping[str, Tensor | float], group: Group = None) -> dict[str, Tensor]:
    """Each value summed over ranks, in float64 on the host, by one collective. All ranks bring the same keys."""
    tensors = {name: _on_host(value) for name, value in values.items()}
    if ranks() == 1 or not tensors:
        return tensors
    names = sorted(tensors)
    flat = torch.cat([tensors[name].flatten() for name in names])
    dist.all_reduce(flat, group=group)
    parts = flat.split([tensors[name].numel() for name in names])
    return {name: part.view_as(tensors[name]) for name, part in zip(names, parts, strict=True)}


def _on_host(value: Tensor | float) -> Tensor:
    return value.cpu().double() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def with_other_stages(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under a pipeline, the entries of all stages, on the host. One that two stages have counts once."""
    if _neighbours.stages is None:
        return values
    stages = gather({name: value.tolist() for name, value in values.items()}, _neighbours.stages)
    return {name: torch.tensor(value, dtype=torch.float64) for stage in stages for name, value in stage.items()}


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def chunk(rows: range, parts: int, index: int) -> range:
    """One shard's rows, as FSDP cuts them: equal runs, of which the last may be short or empty."""
    size = math.ceil(len(rows) / parts)
    return rows[index * size : (index + 1) * size]


def local_rows(tensor: Tensor) -> range:
    """Where `local(tensor)` lies in the whole. A scalar has one row."""
    rows = range(len(tensor) if tensor.ndim else 1)
    for group in reversed(_shards(tensor)):  # experts are dealt out first, and each rank's are then sharded
        rows = chunk(rows, group.size(), group.rank())
    return rows


def _shards(tensor: Tensor) -> tuple[dist.ProcessGroup, ...]:
    """The groups over which the tensor is cut. Its mesh has no axis of copies."""
    return tuple(tensor.device_mesh.get_all_groups()) if hasattr(tensor, "device_mesh") else ()


def vector_norms(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """L2 norms of the whole tensor over `axes`, shaped to broadcast against `local(tensor)`."""
    norms = torch.linalg.vector_norm(local(tensor), dim=axes, keepdim=True)
    for group in _shards(tensor) if {0, -tensor.ndim} & set(axes) else ():
        dist.all_reduce(norms.square_(), group=group)
        norms.sqrt_()
    return norms


def squared_norms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The squared L2 norm of each whole tensor, those of other stages included, on every rank."""
    parts = [local(tensor) for tensor in tensors.values()]
    return _of_whole(tensors, torch.stack(torch._foreach_norm(parts)).square().unbind() if parts else ())


def totals(measure: Callable[[Tensor], Tensor], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same for any measure that adds up over rows, such as a histogram."""
    return _of_whole(tensors, [measure(local(tensor)) for tensor in tensors.values()])


def _of_whole(tensors: Mapping[str, Tensor], parts: Sequence[Tensor]) -> dict[str, Tensor]:
    found, cut = dict(zip(tensors, parts, strict=True)), defaultdict(list)
    for name, tensor in tensors.items():
        for group in _shards(tensor):
            cut[group].append(name)
    for group, names in cut.items():
        sums = torch.stack([found[name] for name in names])
        dist.all_reduce(sums, group=group)
        found |= zip(names, sums, strict=True)
    return with_other_stages(found)


def owners(tensor: Tensor) -> int:
    """Among how many ranks `map_matrices` shares out tensors like this one."""
    copies = _copies(tensor)
    return math.prod(group.size() for group in _shards(tensor)) * (1 if copies is None else copies.size())


def _copies(tensor: Tensor) -> Group:
    return _neighbours.expert_copies if tensor.ndim > 2 else _neighbours.copies


def map_matrices(function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Apply `function`, [N, rows, columns] -> the same, to every whole matrix in tensors of one shape.

    One rank computes each matrix. The results are sharded as the tensors are, and may have taken their memory.
    """
    like, stacked = tensors[0], torch.stack([local(tensor) for tensor in tensors])
    if like.ndim > 2 or not _shards(like):
        results = list(_among_copies(function, stacked.flatten(0, -3), _copies(like)).view_as(stacked))
    else:
        results = list(_among_shards(function, stacked, like))
    if not _shards(like):
        return results
    torch._foreach_copy_([local(tensor) for tensor in tensors], results)
    return list(tensors)


def _among_shards(function: Callable[[Tensor], Tensor], stacked: Tensor, like: Tensor) -> Tensor:
    """Each rank has some rows of all these matrices."""
    (group,), count, height = _shards(like), len(stacked), len(like)
    shards, own = group.size(), len(chunk(range(count), group.size(), group.rank()))
    each, rows = math.ceil(count / shards), math.ceil(height / shards)

    def swap(parts: Tensor) -> Tensor:
        dist.all_to_all_single(received := parts.new_empty(parts.shape), parts.contiguous(), group=group)
        return received

    # [matrices, my rows, C] is traded for [my matrices, rows, C], and back.
    padded = F.pad(stacked, (0, 0, 0, rows - stacked.shape[1], 0, shards * each - count))
    whole = swap(padded.unflatten(0, (shards, each))).transpose(0, 1).flatten(1, 2)
    whole[:own, :height] = _among_copies(function, whole[:own, :height], _copies(like))
    returned = swap(whole.unflatten(1, (shards, rows)).transpose(0, 1)).flatten(0, 1)
    return returned[:count, : stacked.shape[1]]


def _among_copies(function: Callable[[Tensor], Tensor], matrices: Tensor, group: Group) -> Tensor:
    """All ranks of the group have these same matrices."""
    if not len(matrices):
        return matrices
    if group is None:
        return function(matrices)
    own = matrices.new_zeros(math.ceil(len(matrices) / group.size()), *matrices.shape[1:])
    if mine := chunk(range(len(matrices)), group.size(), group.rank()):
        own[: len(mine)] = function(matrices[mine.start : mine.stop])
    results = own.new_empty(group.size(), *own.shape)
    dist.all_gather(list(results), own, group)
    return results.flatten(0, 1)[: len(matrices)]
