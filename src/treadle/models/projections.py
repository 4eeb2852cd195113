"""Layers that read the same input, such as q, k and v, or gate and up. One product can then serve them all."""

import torch
from torch import Tensor, nn

from treadle.models.parameters import Linear
from treadle.ops import layers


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
        return all(map(_only_projects, group)) and len({layer.bias is None for layer in group}) == 1

    def project(self, x: Tensor) -> list[Tensor]:
        """Each layer's output."""
        group: list = self.joint_layers()
        if self.joined is not None:
            bias = None if group[0].bias is None else torch.cat([layer.bias for layer in group])
            sizes = [layer.weight.shape[0] for layer in group]
            return list(layers.linear(x, self.joined, bias).split(sizes, dim=-1))
        if torch.compiler.is_compiling() or not all(map(_only_projects, group)):
            return [layer(x) for layer in group]
        return layers.linears(x, [layer.weight for layer in group], [layer.bias for layer in group])


def _only_projects(layer: nn.Module) -> bool:
    """An adapter, for one, adds its part in a hook."""
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    return type(layer) is Linear and not any(hooks) and "forward" not in vars(layer)
