"""Giving a model that was built on the meta device its memory and its values."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from treadle.errors import InputError
from treadle.models.parameters import Spec, initial_values, specs
from treadle.models.weights import LazyStateDict, model_tensors


def starting_values(
    name: str, shape: Sequence[int], spec: Spec | None, weights: LazyStateDict, seed: int, rows: slice = slice(None)
) -> Tensor:
    """Some rows of one tensor, on the CPU: from `weights`, else fresh. A buffer has no spec and starts at zero."""
    if name in weights:
        values = weights[name]()
        packing = spec.packing if spec is not None and values.is_floating_point() else None
        needed = packing.shape if packing else shape
        if tuple(values.shape) != tuple(needed):
            raise InputError(
                f"The weight {name} has the shape {list(values.shape)}, and the model needs {list(needed)}. "
                "Check that the weights belong to this configuration."
            )
        if packing:
            values = packing.pack(values)
    elif spec is None:
        values = torch.zeros(tuple(shape))
    elif spec.init is None:
        raise InputError(f"{name} has neither values nor an initialiser. Build it off the meta device.")
    else:
        return initial_values(spec.init, shape, seed, name, rows)
    return values[rows] if shape else values


def place(model: nn.Module, weights: LazyStateDict, device: torch.device, seed: int = 0) -> None:
    """Fill the model's tensors, one at a time. One that already has values keeps them, unless `weights` has others."""
    parameter_specs = specs(model)
    for name, tensor in model_tensors(model).items():
        if tensor.is_meta or name in weights:
            values = starting_values(name, tensor.shape, parameter_specs.get(name), weights, seed)
            # Given weights are copied: they may be another model's memory, which training must not change.
            values = values.to(device, tensor.dtype, copy=name in weights, memory_format=torch.contiguous_format)
            swap_values(tensor, values)
    model.to(device)


def swap_values(tensor: Tensor, values: Tensor) -> None:
    """Make `values` the memory of a parameter or buffer. The object stays the same, so tied weights stay tied."""
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, values)
