"""The CPU's backward passes have no side effects: a user's objective and hooks see ordinary gradients."""

from dataclasses import replace

import torch
from torch.testing import assert_close

from treadle.objectives.tokens import TokenObjective
from treadle.step import Trainer

from support import families


class Probing(TokenObjective):
    def terms(self, model, batch, output):
        terms = super().terms(model, batch, output)
        self.seen = torch.autograd.grad(terms["cross_entropy"], list(model.parameters()), retain_graph=True)
        return terms


def wide_job(folder):
    return families.tiny_job("dense", families.prepare(folder), **{"model.depth": 4, "seq_len": 32, "micro_rows": 2})


def gradients_of(trainer):
    trainer.backward(0)
    return trainer.optimizer.gradients()


def test_an_objective_may_take_gradients_of_its_own(tmp_path):
    want = gradients_of(Trainer(wide_job(tmp_path)))
    objective = Probing()
    assert_close(gradients_of(Trainer(replace(wide_job(tmp_path), objective=objective))), want)
    assert len(objective.seen) == len(want)


def test_hooks_on_weights_get_their_gradients(tmp_path):
    want = gradients_of(Trainer(wide_job(tmp_path)))
    trainer = Trainer(wide_job(tmp_path))
    for weight in trainer.job.model.parameters():
        weight.register_hook(lambda gradient: 2 * gradient)
    assert_close(gradients_of(trainer), {name: 2 * gradient for name, gradient in want.items()})
