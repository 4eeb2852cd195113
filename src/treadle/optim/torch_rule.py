"""Any torch.optim class as an update rule. Its state lives in treadle's slots, so it is checkpointed and sharded."""

from typing import Any

import torch
from torch import Tensor

from treadle.errors import SettingsError
from treadle.optim.rules import Rule


class TorchRule(Rule):
    """TorchRule(torch.optim.SGD, momentum=0.9). The learning rate comes from the run's settings and schedule."""

    def __init__(self, optimizer_class: type[torch.optim.Optimizer], **options: Any) -> None:
        if "lr" in options:
            raise SettingsError("A TorchRule takes its learning rate from --optim.lr and the schedule. Leave out lr.")
        self.optimizer_class = optimizer_class
        self.options = options
        self._number_types: dict[str, type] = {}
        """For state that the class keeps as Python numbers, by slot."""

    def new_state(self, weight: Tensor) -> dict[str, Tensor]:
        """A trial step on a copy shows what state the class keeps."""
        name = self.optimizer_class.__name__
        trial = weight.clone()
        trial.grad = torch.ones_like(trial)
        try:
            optimizer = self.optimizer_class([trial], **self.options, lr=1e-3)  # type: ignore[call-arg]
            (group,) = optimizer.param_groups
            group_before = _without_parameters(group)
            optimizer.step()
        except (TypeError, ValueError, RuntimeError) as error:
            raise SettingsError(f"{name} cannot update a parameter of shape {list(weight.shape)}: {error}") from error
        if _without_parameters(group) != group_before:
            raise SettingsError(f"{name} keeps state for all parameters together, which a checkpoint would lose.")

        state = {}
        for slot, value in optimizer.state[trial].items():
            if isinstance(value, Tensor):
                state[slot] = torch.zeros_like(value)
            elif isinstance(value, int | float):
                self._number_types[slot] = type(value)
                state[slot] = torch.zeros((), dtype=torch.float64)
            elif value is not None:
                raise SettingsError(f"{name} keeps a {type(value).__name__} as {slot}. Write it as a treadle.Rule.")
        self.slots = tuple(dict.fromkeys([*self.slots, *state]))
        return state

    def update(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, t: int) -> None:
        parameters = [weight.detach() for weight in weights]
        optimizer = self.optimizer_class(parameters, **self.options, lr=lr)  # type: ignore[call-arg]
        for index, parameter in enumerate(parameters):
            parameter.grad = grads[index]
            if t > 0:  # in the first update the class makes its own state, which need not start at zero
                optimizer.state[parameter] = self._state_of(state, index)
        optimizer.step()
        for slot, tensors in zip(self.slots, state, strict=True):
            for parameter, tensor in zip(parameters, tensors, strict=True):
                if tensor is None:  # only parameters of another shape have this slot
                    continue
                value = optimizer.state[parameter][slot]
                if slot in self._number_types:
                    tensor.fill_(value)
                elif value is not tensor:
                    tensor.copy_(value)

    def _state_of(self, state: list[list[Tensor]], index: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for slot, tensors in zip(self.slots, state, strict=True):
            if tensors[index] is None:
                continue
            values[slot] = tensors[index]
            if slot in self._number_types:
                values[slot] = self._number_types[slot](tensors[index].item())
        return values


def _without_parameters(group: dict[str, Any]) -> str:
    return repr({key: value for key, value in group.items() if key != "params"})
