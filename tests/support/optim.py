"""An optimizer over a few loose parameters, and made-up gradients for them."""

import torch
from torch import nn

from treadle.models.parameters import Spec
from treadle.optim.optimizer import Optimizer
from treadle.settings.optim import OptimSettings, ScheduleSettings

CONSTANT = ScheduleSettings(floor=1.0)


def draw_parameters(shapes, dtype=torch.float64):
    """The same values at every call."""
    generator = torch.Generator().manual_seed(0)
    return {name: nn.Parameter(torch.randn(shape, generator=generator, dtype=dtype)) for name, shape in shapes.items()}


def set_gradients(parameters, seed):
    generator = torch.Generator().manual_seed(seed + 1)
    for parameter in parameters.values():
        parameter.grad = torch.randn(parameter.shape, generator=generator, dtype=parameter.dtype)


def bound_optimizer(parameters, roles, schedule=CONSTANT, **settings):
    optimizer = Optimizer(OptimSettings(**settings), schedule, steps=10)
    optimizer.bind(parameters, {name: Spec(roles[name], None) for name in parameters})
    return optimizer
