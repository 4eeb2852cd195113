"""Which of a model's weights compute in half precision, and casting them: for good, or once for a whole step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.models.parameters import Role, specs
from treadle.models.projections import JointProjections

SMALL_VALUES = 2**22
"""A larger parameter is a product's matrix, whatever it is called."""


def fp32_names(model: nn.Module) -> list[str]:
    """The parameters that are never rounded: gains, biases, routers, and small tables such as Mamba's decay rates."""
    names = []
    for name, spec in specs(model).items():
        is_table = spec.role is Role.MATRIX and not name.endswith("weight")
        is_sensitive = spec.role in (Role.VECTOR, Role.GATE) or is_table
        if is_sensitive and model.get_parameter(name).numel() <= SMALL_VALUES:
            names.append(name)
    return names


def matrices(model: nn.Module) -> list[nn.Parameter]:
    """All the other parameters. The embedding is one, so the residual stream has the compute dtype too."""
    in_fp32 = set(fp32_names(model))
    return [p for name, p in model.named_parameters() if name not in in_fp32 and p.is_floating_point()]


def cast_on_use(blocks: Iterable[nn.Module]) -> Iterator[nn.Parameter]:
    """The blocks' weights that autocast or treadle's operators cast by themselves. transformers' experts are not."""
    for block in blocks:
        for name, parameter in block.named_parameters():
            if name.endswith("weight"):
                yield parameter


def cast_down(parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    """Hold these in the compute dtype: they are frozen, or their fp32 masters lie elsewhere."""
    for parameter in parameters:
        parameter.data = parameter.data.to(dtype)


class StepCasts:
    """Puts one cast of each trained matrix in its place, for all the passes of a step.

    Autocast alone would cast again in each microbatch, and each call of a compiled block would store a copy of its own.
    A cast stores nothing for the backward pass, so every microbatch's gradient can pass through it to the fp32 weight.
    The casts of layers that read the same input are the parts of one matrix, which takes the place of their products.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, left_out: Iterable[nn.Parameter] = ()) -> None:
        self.dtype = dtype
        skipped = set(left_out)
        trained_here = [weight for weight in matrices(model) if weight.requires_grad and not weight.is_meta]
        self.weights = [weight for weight in trained_here if weight not in skipped]
        trained = set(self.weights)
        self.places: list[tuple[dict[str, Any], str, nn.Parameter]] = []  # a tied weight has several
        for module in model.modules():
            for name, weight in module._parameters.items():
                if weight is not None and weight in trained:
                    self.places.append((module._parameters, name, weight))
        self.joint_modules = [module for module in model.modules() if isinstance(module, JointProjections)]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        try:
            casts = self._join()
            casts |= {weight: weight.to(self.dtype) for weight in self.weights if weight not in casts}
            for parameters, name, weight in self.places:
                parameters[name] = casts[weight]
            yield
        finally:
            for parameters, name, weight in self.places:
                parameters[name] = weight
            for module in self.joint_modules:
                module.joined = None

    def _join(self) -> dict[Tensor, Tensor]:
        """Give each module that can use one its joined matrix. Returns each weight's part of it."""
        # Offloaded weights have the dtype already, and joining them would take more memory.
        copied = {weight for weight in self.weights if weight.dtype != self.dtype}
        casts: dict[Tensor, Tensor] = {}
        for module in self.joint_modules:
            if not module.joint or not module.can_join():
                continue
            weights: list[Any] = [layer.weight for layer in module.joint_layers()]
            if copied.issuperset(weights):
                module.joined = torch.cat([weight.to(self.dtype) for weight in weights], dim=-2)
                parts = module.joined.split([weight.shape[-2] for weight in weights], dim=-2)
                casts.update(zip(weights, parts, strict=True))
        return casts
