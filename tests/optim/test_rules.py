"""The update rules, fast and slow, against PyTorch's AdamW and against Muon written out on one matrix at a time."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from treadle.models.parameters import Role
from treadle.ops.kernels import Kernels
from treadle.ops.twins import slow_twins
from treadle.optim import rules
from treadle.optim.newton_schulz import MUONH_ROUNDS, newton_schulz
from treadle.settings.optim import ScheduleSettings

from support import relative_error
from support.accelerator import as_accelerator
from support.ops import draw
from support.optim import bound_optimizer, draw_parameters, set_gradients

both_twins = pytest.mark.parametrize("twin", [nullcontext, slow_twins], ids=["fast", "slow"])


@both_twins
def test_adamw_has_pytorchs_weights_and_moments(twin):
    """Two parameters share each role, as each must count an update only once."""
    shapes = {"a": (5, 7), "b": (7, 3), "gain": (5,), "scalar": ()}
    roles = {"a": Role.MATRIX, "b": Role.MATRIX, "gain": Role.VECTOR, "scalar": Role.VECTOR}
    ours, theirs = draw_parameters(shapes), draw_parameters(shapes)
    optimizer = bound_optimizer(ours, roles, lr=0.1, adam_lr=0.03, beta1=0.8, beta2=0.7, eps=0.01, weight_decay=0.2)
    groups = [
        {"params": [theirs["a"], theirs["b"]], "lr": 0.1, "weight_decay": 0.2},
        {"params": [theirs["gain"], theirs["scalar"]], "lr": 0.03, "weight_decay": 0.0},
    ]
    reference = torch.optim.AdamW(groups, betas=(0.8, 0.7), eps=0.01, foreach=False)

    for step in (0, 1, 5, 6):  # skipped steps must not count in the bias correction
        set_gradients(ours, step)
        set_gradients(theirs, step)
        with twin():
            optimizer.update(step)
        reference.step()

    assert_close(ours, theirs)
    moments = {}
    for name, parameter in theirs.items():
        moments[f"{name}/exp_avg"] = reference.state[parameter]["exp_avg"]
        moments[f"{name}/exp_avg_sq"] = reference.state[parameter]["exp_avg_sq"]
    assert_close(optimizer.state(), moments)


def orthogonalized(matrix, rounds):
    """By way of the singular values, where the optimizer multiplies matrices."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for a, b, c in rounds:
        values = a * values + b * values**3 + c * values**5
    return left @ values.diag() @ right


def matrices(tensor):
    """Views of a matrix, or of each in a stack of experts."""
    return tensor.detach().view(-1, *tensor.shape[-2:]).unbind()


@both_twins
@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_is_orthogonalized_momentum(twin, nesterov, monkeypatch):
    monkeypatch.setattr(rules, "STACK_VALUES", 2 * 4 * 9)  # the three wide matrices take two stacks
    shapes = {"wide0": (4, 9), "tall": (9, 4), "wide1": (4, 9), "wide2": (4, 9), "experts": (3, 6, 5)}
    roles = dict.fromkeys(shapes, Role.MATRIX) | {"experts": Role.EXPERT}
    ours, theirs = draw_parameters(shapes, torch.float32), draw_parameters(shapes, torch.float32)
    first, later = (3.0, -4.0, 2.0), (1.875, -1.25, 0.375)
    settings = {"momentum": 0.9, "momentum_start": 0.5, "momentum_warmup": 2, "nesterov": nesterov}
    settings |= {"ns_steps": 3, "ns_coefficients": (first, later)}
    optimizer = bound_optimizer(ours, roles, name="muon", lr=0.1, weight_decay=0.2, **settings)
    buffers = {name: torch.zeros(shape) for name, shape in shapes.items()}

    for step, momentum in enumerate([0.5, 0.7, 0.9, 0.9]):
        set_gradients(ours, step)
        set_gradients(theirs, step)
        with twin():
            optimizer.update(step)
        assert optimizer.describe(step)["momentum"] == pytest.approx(momentum)
        for name, parameter in theirs.items():
            buffers[name] = momentum * buffers[name] + (1 - momentum) * parameter.grad
            update = buffers[name]
            if nesterov:
                update = momentum * buffers[name] + (1 - momentum) * parameter.grad
            for weight, matrix in zip(matrices(parameter), matrices(update), strict=True):
                rows, columns = weight.shape
                weight *= 1 - 0.1 * 0.2
                weight -= 0.1 * max(1, rows / columns) ** 0.5 * orthogonalized(matrix, [first, later, later])

    assert_close(ours, theirs)
    assert_close(optimizer.state(), {f"{name}/momentum": buffer for name, buffer in buffers.items()})


def test_adamh_takes_pytorchs_adam_direction_and_keeps_each_experts_norm():
    shapes = {"experts": (3, 6, 5)}
    ours, theirs, probe = draw_parameters(shapes), draw_parameters(shapes), draw_parameters(shapes)
    optimizer = bound_optimizer(ours, {"experts": Role.EXPERT}, name="adamh", lr=0.1)
    reference = torch.optim.Adam(probe.values(), lr=1.0, betas=(0.9, 0.95))

    for step in range(3):
        set_gradients(ours, step)
        set_gradients(probe, step)
        optimizer.update(step)
        probe["experts"].detach().zero_()  # from zero at a rate of 1, it lands on Adam's step
        reference.step()
        for weight, move in zip(matrices(theirs["experts"]), matrices(probe["experts"]), strict=True):
            radius = weight.norm()
            weight += 0.1 * radius * move / move.norm()
            weight *= radius / weight.norm()

    assert_close(ours, theirs)


def moves(kernels, **settings):
    """How far four updates take some weights, at a learning rate and a momentum that change."""
    shapes = {"wide0": (4, 9), "wide1": (4, 9), "tall": (9, 4), "square": (5, 5), "experts": (3, 6, 5), "head": (7, 4)}
    roles = dict.fromkeys(shapes, Role.MATRIX) | {"experts": Role.EXPERT, "head": Role.HEAD}
    parameters, start = draw_parameters(shapes, torch.float32), draw_parameters(shapes, torch.float32)
    optimizer = bound_optimizer(parameters, roles, ScheduleSettings(), lr=0.1, momentum_warmup=3, **settings)
    for step in range(4):
        set_gradients(parameters, step)
        parameters["experts"].grad[0] = 0  # an expert without tokens
        with kernels.active():
            optimizer.update(step)
    return {name: (parameters[name] - start[name]).detach() for name in shapes}


@pytest.mark.parametrize("name", ["muon", "muonh", "adamh"])
@pytest.mark.parametrize(("ns_dtype", "limit"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_the_passes_that_are_compiled_give_the_definitions_update(name, ns_dtype, limit):
    with slow_twins():
        want = moves(Kernels(), name=name, ns_dtype="float32")
    got = moves(Kernels(compiled_updates=True), name=name, ns_dtype=ns_dtype)
    assert relative_error(got, want) < limit


def test_the_compiled_passes_have_one_graph_for_a_matrix_and_one_for_a_stack():
    want = moves(Kernels(), name="muonh", ns_dtype="float32")
    with as_accelerator(backend="eager") as compiler:
        got = moves(Kernels(compile=True, compiled_updates=True), name="muonh", ns_dtype="float32")
    assert compiler.frame_count == 3 * 2
    assert relative_error(got, want) < 1e-4


@pytest.mark.parametrize("shape", [(3, 5, 9), (3, 9, 5), (2, 6, 6), (2, 4, 40)])
def test_newton_schulz(shape):
    (stack,) = draw(shape)
    with slow_twins():
        want = torch.cat([newton_schulz(matrix[None], MUONH_ROUNDS, 1e-8) for matrix in stack])
    assert_close(newton_schulz(stack, MUONH_ROUNDS, 1e-8), want)
