"""A whole copy of a sharded or pipelined model on every rank, for as long as it generates.

Gathering once is far quicker than gathering each layer for each token, and lets the ranks work at their own pace.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from treadle import collectives
from treadle.models.base import Model
from treadle.models.placing import swap_values
from treadle.models.precision import matrices
from treadle.models.weights import model_tensors


def without_weights(model: Model, dtype: torch.dtype) -> Model:
    """A copy whose parameters have no memory, and whose matrices have the dtype that they compute in."""
    rounded = set() if dtype == torch.float32 else set(matrices(model))
    empty = {}  # deepcopy takes whatever its memo holds for an object as that object's copy
    for parameter in model.parameters():
        values = torch.empty(parameter.shape, dtype=dtype if parameter in rounded else parameter.dtype, device="meta")
        empty[id(parameter)] = nn.Parameter(values, requires_grad=False)
    return copy.deepcopy(model, empty).eval()


@contextmanager
def gathered(
    empty: Model, parts: Mapping[str, Tensor], stages: collectives.Group, device: torch.device
) -> Iterator[Model]:
    """Fills `empty` from the ranks' `parts`. `stages` are the ranks that hold the other layers, in a pipeline."""
    holders: dict[str, int] = {}
    if stages is not None:
        for rank, names in collectives.gather((collectives.rank(), list(parts)), stages):
            holders |= dict.fromkeys(names, rank)
    tensors = model_tensors(empty)
    try:
        for name, tensor in tensors.items():
            if name in parts:
                values = _whole(parts[name].detach().to(tensor.dtype))
            else:
                values = torch.empty_like(tensor, device=device)
            if stages is not None:
                dist.broadcast(values, holders[name], stages)
            swap_values(tensor, values.detach())  # the broadcast may still hold a reference to `values`
        yield empty.to(device)
    finally:
        for parameter in empty.parameters():
            swap_values(parameter, torch.empty_like(parameter, device="meta"))


def _whole(part: Tensor) -> Tensor:
    if not isinstance(part, DTensor):
        return part.clone()
    return part.full_tensor().clone()  # a plain tensor, where the collective gives a subclass
