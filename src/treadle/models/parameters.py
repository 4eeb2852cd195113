"""Each parameter has a role, which picks its optimizer, and an initialiser, which needs only the seed and its name."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from treadle.ops import layers
from treadle.seeds import torch_generator

Init = Callable[[Tensor, torch.Generator], object]
"""Fills a tensor in place."""


class Role(enum.Enum):
    MATRIX = "matrix"
    """A hidden matrix."""
    EXPERT = "expert"
    """An expert's matrix, or a stack of them."""
    EMBEDDING = "embedding"
    HEAD = "head"
    GATE = "gate"
    """A matrix whose rows stand alone, such as a router."""
    VECTOR = "vector"
    """A norm's weight, a bias or a scalar."""
    ADAPTER = "adapter"


@dataclass(frozen=True)
class Packing:
    """How a frozen matrix is held as bytes, in fewer bits a value."""

    shape: torch.Size
    """Of the matrix itself, as it is stored."""
    pack: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Spec:
    role: Role
    init: Init | None
    """None for a parameter that its module initialises itself."""
    unit_axis: int | None = None
    """After each update, the vectors along this axis are scaled to length 1."""
    packing: Packing | None = None


def constant(value: float) -> Init:
    return lambda tensor, _: tensor.fill_(value)


def normal(deviation: float) -> Init:
    return lambda tensor, generator: tensor.normal_(0, deviation, generator=generator)


def uniform(bound: float) -> Init:
    return lambda tensor, generator: tensor.uniform_(-bound, bound, generator=generator)


def declare(module: nn.Module, name: str, shape: Sequence[int], spec: Spec) -> None:
    """Give a module a parameter that has no memory yet: the layout allocates and fills only this rank's part."""
    module.register_parameter(name, nn.Parameter(torch.empty(tuple(shape), device="meta")))
    set_spec(module, name, spec)


def set_spec(model: nn.Module, path: str, spec: Spec) -> None:
    """`path` is the parameter's name within `model`."""
    owner, _, name = path.rpartition(".")
    module = model.get_submodule(owner)
    # Kept on the module, because sharding replaces the parameter objects.
    vars(module).setdefault("_specs", {})[name] = spec


def specs(model: nn.Module) -> dict[str, Spec]:
    """By parameter name. Plain torch modules get a role from their type and shape."""
    by_name = {}
    for path, parameter in model.named_parameters():
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        declared = vars(module).get("_specs", {})
        if name in declared:
            by_name[path] = declared[name]
        elif parameter.ndim != 2:
            by_name[path] = Spec(Role.VECTOR, None)
        elif isinstance(module, nn.Embedding):
            by_name[path] = Spec(Role.EMBEDDING, None)
        else:
            by_name[path] = Spec(Role.MATRIX, None)
    return by_name


def dense_shapes(model: nn.Module) -> dict[str, torch.Size]:
    """By parameter name. A packed matrix has the shape that it stands for."""
    shapes = {}
    for path, parameter in model.named_parameters():
        shapes[path] = parameter.shape
        if not parameter.is_floating_point():
            owner, _, name = path.rpartition(".")
            spec = vars(model.get_submodule(owner)).get("_specs", {}).get(name)
            if spec is not None and spec.packing is not None:
                shapes[path] = spec.packing.shape
    return shapes


def initial_values(init: Init, shape: Sequence[int], seed: int, name: str, rows: slice = slice(None)) -> Tensor:
    """Some rows of a fresh parameter, on the CPU. Each matrix of a stack is drawn alone, so a rank draws its own."""
    if len(shape) < 3:
        values = torch.empty(tuple(shape))
        init(values, torch_generator(seed, name))
        return values[rows] if shape else values
    indices = range(shape[0])[rows]
    values = torch.empty(len(indices), *shape[1:])
    for matrix, index in zip(values, indices, strict=True):
        init(matrix, torch_generator(seed, name, index))
    return values


class Linear(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, inputs: int, outputs: int, init: Init, role: Role = Role.MATRIX, bias: Init | None = None):
        super().__init__()
        declare(self, "weight", (outputs, inputs), Spec(role, init))
        if bias is None:
            self.register_parameter("bias", None)
        else:
            declare(self, "bias", (outputs,), Spec(Role.VECTOR, bias))

    def forward(self, x: Tensor) -> Tensor:
        return layers.linear(x, self.weight, self.bias)


class AdoptedLinear(nn.Linear):
    """A layer of a transformers model, multiplied as treadle's own are."""

    def forward(self, x: Tensor) -> Tensor:
        return layers.linear(x, self.weight, self.bias)


def adopt_linear_layers(model: nn.Module) -> None:
    """Each stays the same object. A subclass of `nn.Linear` may do more than multiply, so it is left alone."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = AdoptedLinear


class Embedding(nn.Module):
    weight: Tensor

    def __init__(self, entries: int, width: int, init: Init) -> None:
        super().__init__()
        declare(self, "weight", (entries, width), Spec(Role.EMBEDDING, init))

    def forward(self, ids: Tensor) -> Tensor:
        return layers.embed(ids, self.weight)


class RMSNorm(nn.Module):
    weight: Tensor

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        declare(self, "weight", (width,), Spec(Role.VECTOR, constant(1)))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return layers.rms_norm(x, self.weight, self.eps)


class LayerNorm(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        declare(self, "weight", (width,), Spec(Role.VECTOR, constant(1)))
        declare(self, "bias", (width,), Spec(Role.VECTOR, constant(0)))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
