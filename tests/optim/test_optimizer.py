"""What the optimizer does around its rules: clipping, missing gradients and the choice of learning rates."""

import pytest
import torch
from torch.testing import assert_close

from treadle.errors import SettingsError
from treadle.models.parameters import Role
from treadle.ops import device
from treadle.optim.optimizer import Optimizer
from treadle.settings.optim import OptimSettings, ScheduleSettings

from support.accelerator import as_accelerator
from support.optim import bound_optimizer, draw_parameters, set_gradients

SHAPES = {"matrix": (5, 7), "table": (9, 5), "gain": (5,)}
ROLES = {"matrix": Role.MATRIX, "table": Role.EMBEDDING, "gain": Role.VECTOR}


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(("clip", "max_norm"), [(0.5, 0.5), (100.0, 100.0), (None, torch.inf), (0.0, torch.inf)])
def test_clipping_is_pytorchs_and_is_off_at_none_or_zero(clip, max_norm, offload):
    ours, theirs = draw_parameters(SHAPES, torch.float32), draw_parameters(SHAPES, torch.float32)
    optimizer = bound_optimizer(ours, ROLES, lr=0.1, clip=clip, offload=offload)
    set_gradients(ours, 0)
    set_gradients(theirs, 0)

    norm = optimizer.gradient_norm()
    optimizer.clip_gradients(norm)

    assert 0.5 < norm < 100
    assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs.values(), max_norm).item())
    assert_close(optimizer.gradients(), {name: parameter.grad for name, parameter in theirs.items()})


def test_a_parameter_without_a_gradient_moves_as_with_a_gradient_of_zero():
    ours, theirs = draw_parameters(SHAPES), draw_parameters(SHAPES)
    optimizer = bound_optimizer(ours, ROLES, lr=0.1)
    reference = torch.optim.Adam(theirs.values(), lr=0.1, betas=(0.9, 0.95))
    set_gradients(ours, 0)
    set_gradients(theirs, 0)
    for step in range(2):
        optimizer.update(step)
        optimizer.clear_gradients()
        reference.step()
        reference.zero_grad(set_to_none=False)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("settings", "role", "rate"),
    [
        ({"name": "muon"}, Role.VECTOR, 1.0),
        ({"name": "muon", "adam_lr": 0.5}, Role.HEAD, 0.5),
        ({"name": "muon", "adam_lr": 0.5}, Role.ADAPTER, 0.5),
        ({"name": "adamw", "adam_lr": 0.5}, Role.ADAPTER, 1.0),
        ({"adam_lr": 0.0}, Role.GATE, 0.0),  # 0 is a rate, not the lack of one
        ({"adam_lr": 0.5, "embed_lr": 0.0}, Role.EMBEDDING, 0.0),
    ],
)
def test_a_role_without_a_learning_rate_of_its_own_falls_back(settings, role, rate):
    optimizer = Optimizer(OptimSettings(lr=1.0, **settings), ScheduleSettings(), steps=10)
    assert optimizer.peak_rate(role) == rate


def test_the_main_learning_rate_must_be_given():
    with pytest.raises(SettingsError, match=r"optim\.lr is not set"):
        Optimizer(OptimSettings(), ScheduleSettings(), steps=10)


def test_offloaded_gradients_are_awaited_one_pass_later(monkeypatch):
    """The stand-in's copies hold rubbish until they have been waited for, as a GPU's would."""
    waited = []

    def start_fetching(tensors):
        copies = [torch.full_like(tensor, torch.nan) for tensor in tensors]
        values = [tensor.clone() for tensor in tensors]

        def wait():
            waited.append(len(copies))
            return [copy.copy_(value) for copy, value in zip(copies, values, strict=True)]

        return wait

    monkeypatch.setattr(device, "start_fetching", start_fetching)
    parameters = draw_parameters({"matrix": (3, 4)}, torch.float32)
    optimizer = bound_optimizer(parameters, {"matrix": Role.MATRIX}, lr=0.1, offload=True)

    def backward(value):
        parameters["matrix"].grad = torch.full((3, 4), value)
        optimizer.collect()

    with as_accelerator():
        backward(100.0)  # of a step that ran out of memory
        optimizer.clear_gradients()
        backward(1.0)
        assert waited == [] and parameters["matrix"].grad is None
        backward(2.0)
        assert waited == [1]
        assert torch.equal(optimizer.gradients()["matrix"], torch.full((3, 4), 3.0))
