"""Whole-tensor answers about tensors that may be spread over ranks. In one process each is the plain operation.

A tensor is only ever sharded along its first axis: a matrix by rows, a stack of experts by expert.
"""

import functools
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
    """The ranks that a tensor's own device mesh does not tell of. Each is None where this rank is alone."""

    stages: Group = None
    """Ranks that hold the other layers."""
    copies: Group = None
    """Ranks that hold the same rows of the matrices."""
    expert_copies: Group = None
    """Ranks that hold the same experts."""


_groups = ProcessGroups()


def set_groups(groups: ProcessGroups) -> None:
    """Called by the layout that places a model."""
    global _groups
    _groups = groups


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
    """Every rank runs `action` and gets all the results, or the first error, so that none is left waiting."""
    if ranks() == 1:
        return [action()]
    own_outcome: Any
    try:
        own_outcome = action()
    except (TreadleError, OSError) as error:
        own_outcome = error
    outcomes = gather(own_outcome, group)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_first_rank(action: Callable[[], T], group: Group = None) -> T:
    """Rank 0 acts while the others wait. All get its result, or its error."""

    def act_if_first() -> Any:
        return action() if rank() == 0 else None

    return on_every_rank(act_if_first, group)[0]


def add_up(values: Mapping[str, Tensor | float], group: Group = None) -> dict[str, Tensor]:
    """Each value summed over ranks, in float64 on the host, by one collective. All ranks bring the same keys."""
    tensors = {name: _on_host(value) for name, value in values.items()}
    if ranks() == 1 or not tensors:
        return tensors
    sums = {}
    for name in sorted(name for name, tensor in tensors.items() if tensor.is_sparse):  # ranks hold different cells
        sums[name] = functools.reduce(torch.add, gather(tensors.pop(name), group))
    names = sorted(tensors)
    flat = torch.cat([tensors[name].flatten() for name in names])
    dist.all_reduce(flat, group=group)
    parts = flat.split([tensors[name].numel() for name in names])
    return sums | {name: part.view_as(tensors[name]) for name, part in zip(names, parts, strict=True)}


def _on_host(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value.cpu().double()
    return torch.tensor(value, dtype=torch.float64)


def with_other_stages(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under a pipeline, the entries of all stages, on the host. One that two stages have counts once."""
    if _groups.stages is None:
        return values
    own_values = {name: value.tolist() for name, value in values.items()}
    merged = {}
    for stage_values in gather(own_values, _groups.stages):
        for name, value in stage_values.items():
            merged[name] = torch.tensor(value, dtype=torch.float64)
    return merged


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, sharing its memory."""
    # A DTensor is told by its attributes, as importing its class would slow down the start of every run.
    if not hasattr(tensor, "to_local"):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def chunk(rows: range, parts: int, index: int) -> range:
    """One shard's rows, as FSDP cuts them: equal runs, of which the last may be short or empty."""
    size = math.ceil(len(rows) / parts)
    return rows[index * size : (index + 1) * size]


def local_rows(tensor: Tensor) -> range:
    """Where `local(tensor)` lies in the whole. A scalar has one row."""
    rows = range(len(tensor) if tensor.ndim else 1)
    for group in reversed(_shard_groups(tensor)):  # experts are dealt out first, and each rank's are then sharded
        rows = chunk(rows, group.size(), group.rank())
    return rows


def _shard_groups(tensor: Tensor) -> tuple[dist.ProcessGroup, ...]:
    """The groups over which the tensor is cut. Its mesh has no axis of copies."""
    if not hasattr(tensor, "device_mesh"):
        return ()
    return tuple(tensor.device_mesh.get_all_groups())


def vector_norms(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """L2 norms of the whole tensor over `axes`, shaped to broadcast against `local(tensor)`."""
    norms = torch.linalg.vector_norm(local(tensor), dim=axes, keepdim=True)
    crosses_shards = 0 in axes or -tensor.ndim in axes
    if crosses_shards:
        for group in _shard_groups(tensor):
            dist.all_reduce(norms.square_(), group=group)
            norms.sqrt_()
    return norms


def sum_over_row_shards(values: Tensor, like: Tensor) -> None:
    """Turn sums over this rank's rows of matrices that are sharded as `like` into sums over all rows, in place."""
    if like.ndim == 2:  # a stack of experts is cut between its matrices
        for group in _shard_groups(like):
            dist.all_reduce(values, group=group)


def squared_norms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The squared L2 norm of each whole tensor, those of other stages included, on every rank."""
    if not tensors:  # this stage must still join the others' collective
        return with_other_stages({})
    norms = torch._foreach_norm([local(tensor) for tensor in tensors.values()])
    return _sum_over_shards(tensors, torch.stack(norms).square().unbind())


def totals(measure: Callable[[Tensor], Tensor], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same for any measure that adds up over rows, such as a histogram."""
    return _sum_over_shards(tensors, [measure(local(tensor)) for tensor in tensors.values()])


def _sum_over_shards(tensors: Mapping[str, Tensor], local_values: Sequence[Tensor]) -> dict[str, Tensor]:
    """From a value for this rank's part of each tensor to one for the whole, by one collective for each group."""
    values = dict(zip(tensors, local_values, strict=True))
    names_by_group = defaultdict(list)
    for name, tensor in tensors.items():
        for group in _shard_groups(tensor):
            names_by_group[group].append(name)
    for group, names in names_by_group.items():
        sums = torch.stack([values[name] for name in names])
        dist.all_reduce(sums, group=group)
        values.update(zip(names, sums, strict=True))
    return with_other_stages(values)


def owners(tensor: Tensor) -> int:
    """Among how many ranks `map_matrices` shares out tensors like this one."""
    count = math.prod(group.size() for group in _shard_groups(tensor))
    copies = _copy_group(tensor)
    if copies is not None:
        count *= copies.size()
    return count


def _copy_group(tensor: Tensor) -> Group:
    is_expert_stack = tensor.ndim > 2
    return _groups.expert_copies if is_expert_stack else _groups.copies


def map_matrices(function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Apply `function`, [N, rows, columns] -> the same, to every whole matrix in tensors of one shape.

    One rank computes each matrix. The results are sharded as the tensors are, and may have taken their memory.
    They travel between copies in `dtype`, which must be the precision that they were computed in.
    """
    parts = [local(tensor) for tensor in tensors]
    results = map_parts(function, parts, tensors[0], dtype)
    if not _shard_groups(tensors[0]):
        return results
    torch._foreach_copy_(parts, results)
    return list(tensors)


def map_parts(
    function: Callable[[Tensor], Tensor], parts: Sequence[Tensor], like: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    """The same, from this rank's parts of tensors that are sharded as `like` to its parts of the results."""
    stacked = parts[0][None] if len(parts) == 1 else torch.stack(list(parts))
    if _shard_groups(like) and like.ndim <= 2:
        return list(_among_shards(function, stacked, like, dtype))
    # The matrices are whole here, as a stack of experts is cut between them.
    return list(_among_copies(function, stacked.flatten(0, -3), _copy_group(like), dtype).view_as(stacked))


def _among_shards(function: Callable[[Tensor], Tensor], stacked: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Each rank has some rows of all these matrices. It trades them for all rows of some, computes, and trades back."""
    (group,) = _shard_groups(like)
    shards = group.size()
    matrices, own_rows, _ = stacked.shape
    whole_rows = len(like)
    own_matrices = len(chunk(range(matrices), shards, group.rank()))

    # All ranks must send parts of one size, so those with fewer rows or matrices pad them.
    rows_per_rank = math.ceil(whole_rows / shards)
    matrices_per_rank = math.ceil(matrices / shards)
    padded = F.pad(stacked, (0, 0, 0, rows_per_rank - own_rows, 0, shards * matrices_per_rank - matrices))

    # [shards, matrices_per_rank, rows_per_rank, columns] -> [matrices_per_rank, shards * rows_per_rank, columns]
    whole = _all_to_all(padded.unflatten(0, (shards, matrices_per_rank)), group).transpose(0, 1).flatten(1, 2)
    unpadded = whole[:own_matrices, :whole_rows]
    unpadded.copy_(_among_copies(function, unpadded, _copy_group(like), dtype))
    returned = _all_to_all(whole.unflatten(1, (shards, rows_per_rank)).transpose(0, 1), group).flatten(0, 1)
    return returned[:matrices, :own_rows]


def _all_to_all(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Send parts[n] to rank n of the group. The result's [n] is what rank n sent."""
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=group)
    return received


def _among_copies(function: Callable[[Tensor], Tensor], matrices: Tensor, group: Group, dtype: torch.dtype) -> Tensor:
    """All ranks of the group have these same matrices. Each computes some, and all get every result."""
    if len(matrices) == 0:
        return matrices
    if group is None:
        return function(matrices)
    matrices_per_rank = math.ceil(len(matrices) / group.size())
    own_results = matrices.new_zeros(matrices_per_rank, *matrices.shape[1:], dtype=dtype)
    own = chunk(range(len(matrices)), group.size(), group.rank())
    if own:
        own_results[: len(own)] = function(matrices[own.start : own.stop])
    results = own_results.new_empty(group.size(), *own_results.shape)
    dist.all_gather(list(results), own_results, group)
    return results.flatten(0, 1)[: len(matrices)].to(matrices.dtype)
