"""Whole steps and runs through an accelerator's branches, on a CPU that passes for one."""

import pytest
import torch

from treadle.ops.twins import slow_twins
from treadle.step import Trainer

from support import families, relative_error
from support.accelerator import A100, H100, T4, as_accelerator


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.prepare(tmp_path_factory.mktemp("families"))


def first_step(family, folder, **changes):
    trainer = Trainer(families.tiny_job(family, folder, **changes))
    if trainer.loss_scale.enabled:
        trainer.loss_scale.value = 2.0**10  # a run finds such a scale within its first steps
    result = trainer.backward(0)
    return trainer, result.loss, {name: grad.clone() for name, grad in trainer.optimizer.gradients().items()}


@pytest.mark.parametrize("family", families.NAMES)
def test_each_card_takes_the_step_of_the_slow_twins(family, folder):
    with slow_twins():
        _, want_loss, want = first_step(family, folder, precision="fp32")
    for card, precision, limit in ((A100, "fp32", 1e-4), (H100, None, 1e-1), (T4, None, 2e-2)):
        with as_accelerator(card):
            _, loss, gradients = first_step(family, folder, precision=precision)
        assert loss == pytest.approx(want_loss, rel=limit / 10)
        assert relative_error(gradients, want) < limit
        assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}
