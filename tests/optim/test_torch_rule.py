import pytest
import torch

from treadle import Optimizer, OptimSettings, ScheduleSettings, SettingsError, TorchRule
from treadle.models.parameters import specs


class Counting(torch.optim.Optimizer):
    """Keeps a Python number, as many optimizers outside PyTorch do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["count"] = self.state[parameter].get("count", 0) + 1
                parameter.data -= group["lr"] * parameter.grad / self.state[parameter]["count"]


def bound(rule):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    optimizer = Optimizer(OptimSettings(lr=0.1), ScheduleSettings(), steps=4).using(rule)
    optimizer.bind(dict(model.named_parameters()), specs(model))
    return model, optimizer


def backward(model, step):
    model.zero_grad()
    model(torch.arange(3.0) - step).square().sum().backward()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.NAdam, {}),
        (torch.optim.Rprop, {}),
        (torch.optim.Adagrad, {"initial_accumulator_value": 0.5}),
        (torch.optim.Adafactor, {}),
        (Counting, {}),
    ],
)
def test_it_steps_as_the_class_does_when_only_its_saved_state_carries_over(kind, options):
    model, optimizer = bound(TorchRule(kind, **options))
    twin, _ = bound(TorchRule(kind, **options))
    theirs = kind(twin.parameters(), lr=0.1, **options)
    for step in range(4):
        backward(twin, step)
        theirs.param_groups[0]["lr"] = 0.1 * optimizer.factor(step)
        theirs.step()

        saved, weights = optimizer.state(), model.state_dict()
        model, optimizer = bound(TorchRule(kind, **options))
        model.load_state_dict(weights)
        for name, tensor in optimizer.state().items():
            tensor.copy_(saved[name])
        optimizer.updates = step
        backward(model, step)
        optimizer.update(step)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_class_that_needs_a_closure_is_refused():
    with pytest.raises(SettingsError, match="LBFGS cannot update"):
        bound(TorchRule(torch.optim.LBFGS))
