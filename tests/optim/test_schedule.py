"""The schedule's corners, worked out by hand, and its decay against PyTorch's schedulers."""

import pytest
import torch
from torch.optim import lr_scheduler

from treadle.errors import SettingsError
from treadle.optim.schedule import rate_factor, resolve_schedule
from treadle.settings.optim import ScheduleSettings


def factors(steps, **settings):
    """At each step, and at two more after the end."""
    schedule = resolve_schedule(ScheduleSettings(**settings), steps)
    return [rate_factor(schedule, steps, step) for step in range(steps + 2)]


@pytest.mark.parametrize(
    ("settings", "steps", "warmup", "decay"),
    [
        ({}, 100, 0, 100),
        ({"warmup_steps": 10}, 10, 10, 0),
        ({"warmup_fraction": 0.29, "decay_fraction": 0.57}, 100, 29, 57),  # as floats, both products fall short
        ({"warmup_fraction": 0.01}, 10, 1, 9),
        ({"warmup_fraction": 0.01, "warmup_from_zero": True}, 10, 0, 10),
        ({"warmup_fraction": 0.0}, 10, 0, 10),
        ({"warmup_fraction": 0.1, "warmup_steps": 5, "decay_fraction": 0.5, "decay_steps": 20}, 100, 5, 20),
        ({"warmup_fraction": 0.1, "warmup_steps": 5, "decay_fraction": 0.5, "decay_steps": 20}, 20, 2, 10),
        ({"warmup_steps": 30, "decay_fraction": 1.0}, 100, 30, 70),
    ],
)
def test_lengths_in_steps(settings, steps, warmup, decay):
    schedule = resolve_schedule(ScheduleSettings(**settings), steps)
    assert (schedule.warmup_steps, schedule.decay_steps) == (warmup, decay)
    assert resolve_schedule(schedule, steps) == schedule  # a resumed run resolves it again


@pytest.mark.parametrize("settings", [{"warmup_steps": 11}, {"warmup_steps": 4, "decay_steps": 7}])
def test_lengths_that_do_not_fit_are_refused(settings):
    with pytest.raises(SettingsError, match="do not fit in 10 steps"):
        resolve_schedule(ScheduleSettings(**settings), 10)


def test_warmup_plateau_and_decay():
    shape = {"warmup_steps": 2, "decay": "linear", "decay_steps": 4, "floor": 0.2}
    after_warmup = [1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]
    assert factors(8, **shape) == pytest.approx([0.5, 1, *after_warmup])
    assert factors(8, **shape, warmup_from_zero=True) == pytest.approx([0, 0.5, *after_warmup])


def test_every_step_has_the_peak_rate_without_warmup_or_decay():
    assert factors(3, decay_steps=0)[:3] == [1, 1, 1]


def test_the_cosine_is_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    reference = lr_scheduler.CosineAnnealingLR(optimizer, T_max=17, eta_min=0.25)
    for factor in factors(20, warmup_steps=3, floor=0.25)[3:21]:
        assert factor == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()
