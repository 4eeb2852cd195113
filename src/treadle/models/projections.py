"""Layers that read the same input, such as q, k and v, or gate and up. One product can then serve them all."""

import torch
from torch import Tensor, nn

from treadle.models.parameters import Linear
from treadle.ops import layers

_PLAIN_FORWARD = Linear.forward
"""A recipe file may put another in its place, on one layer or on the class."""


class JointProjections(nn.Module):
    """A module with such layers. Each keeps its own weight, so no stored tensor changes its name or shape."""

    joint: tuple[str, ...] = ()
    """The names of the layers."""
    joined: Tensor | None = None
    """Their matrices one below the other. `StepCasts` sets it for the length of a step, as it casts them."""

    def joint_layers(self) -> list[nn.Module]:
        return [getattr(self, name) for name in self.joint]

    def can_join(self) -> bool:
        group = self.joint_layers()
        if not all(map(_only_projects, group)):
            return False
        has_bias = [layer.bias is not None for layer in group]
        return all(has_bias) or not any(has_bias)

    def project(self, x: Tensor) -> list[Tensor]:
        """The same as `[layer(x) for layer in self.joint_layers()]`, in one product where that is possible."""
        group: list = self.joint_layers()
        if self.joined is not None:
            bias = None if group[0].bias is None else torch.cat([layer.bias for layer in group])
            sizes = [layer.weight.shape[0] for layer in group]
            return list(layers.linear(x, self.joined, bias).split(sizes, dim=-1))
        if torch.compiler.is_compiling() or not all(map(_only_projects, group)):
            return [layer(x) for layer in group]
        return layers.linears(x, [layer.weight for layer in group], [layer.bias for layer in group])


def _only_projects(layer: nn.Module) -> bool:
    """Whether calling it does nothing but multiply and add a bias. An adapter, for one, adds its part in a hook."""
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    has_own_forward = "forward" in vars(layer) or Linear.forward is not _PLAIN_FORWARD
    return type(layer) is Linear and not any(hooks) and not has_own_forward
