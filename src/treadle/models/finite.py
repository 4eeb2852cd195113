"""Weights that are NaN or infinite are refused where they are read, so no command gives results from them."""

from functools import partial

import torch
from torch import Tensor, nn

from treadle.errors import InputError
from treadle.models.weights import LazyStateDict, LazyTensor


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    if tensor.element_size() == 1:  # torch cannot compare 8-bit floats
        tensor = tensor.float()
    lowest, highest = torch.aminmax(tensor)  # both are NaN if any value is, and no mask is allocated
    return bool(lowest.isfinite() & highest.isfinite())


def refusing_non_finite(model: nn.Module, weights: LazyStateDict, place: object) -> LazyStateDict:
    """The same weights, each checked as it is read. Buffers are not, as a mask may well hold infinity."""

    def checked(name: str, read: LazyTensor) -> Tensor:
        tensor = read()
        if not is_finite(tensor):
            raise InputError(f"{place}: the weight {name} is NaN or infinite. Use an earlier checkpoint of the model.")
        return tensor

    parameters = {name for name, _ in model.named_parameters()}
    return weights | {name: partial(checked, name, read) for name, read in weights.items() if name in parameters}
