"""The optimizer: an update rule and a learning rate for each parameter role, and the state that goes with them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from treadle.collectives import local, squared_norms, vector_norms
from treadle.errors import SettingsError
from treadle.models.parameters import Role, Spec
from treadle.ops import device as devices
from treadle.ops.updates import MATRIX_AXES
from treadle.optim.rules import AdamH, AdamW, Muon, MuonH, Rule
from treadle.optim.schedule import rate_factor, resolve_schedule
from treadle.settings.optim import OptimSettings, ScheduleSettings

HIDDEN = (Role.MATRIX, Role.EXPERT)


@dataclass
class ParameterGroup:
    """The parameters of one role, with their peak learning rate."""

    rule: Rule
    lr: float
    names: list[str] = field(default_factory=list)


class Optimizer:
    """Holds no memory until `bind`. To use an update rule of your own, see `using`."""

    def __init__(self, settings: OptimSettings, schedule: ScheduleSettings, steps: int) -> None:
        if settings.lr is None:
            raise SettingsError("optim.lr is not set. Give a peak learning rate.")
        self.settings = settings
        self.lr: float = settings.lr
        """The main peak learning rate."""
        self.schedule = resolve_schedule(schedule, steps)
        self.steps = steps
        self.updates = 0
        """Updates made so far: fewer than the steps taken if some were skipped."""
        self.own_rules: Mapping[Role, Rule] = {}

    def using(self, rule: Rule, *roles: Role) -> Self:
        """A copy that updates these roles, or all, with `rule`. Learning rates, schedule and clipping stay."""
        optimizer = copy.copy(self)
        optimizer.own_rules = {**self.own_rules, **dict.fromkeys(roles or Role, rule)}
        return optimizer

    def rule(self, role: Role) -> Rule:
        """The update rule for parameters of this role."""
        if role in self.own_rules:
            return self.own_rules[role]
        settings = self.settings
        if settings.name in ("muonh", "adamh"):
            if role in HIDDEN and settings.name == "muonh":
                return MuonH(settings)
            if role in HIDDEN or role is Role.HEAD:
                return AdamH(settings)
            return AdamW(settings)
        decay = 0.0 if role is Role.VECTOR else settings.weight_decay
        if role in HIDDEN and settings.name == "muon":
            return Muon(settings, decay)
        return AdamW(settings, decay)

    def peak_rate(self, role: Role) -> float:
        """The peak learning rate of this role: its own if it has one, else `lr` or `adam_lr`."""
        settings = self.settings
        own_rates = {
            Role.EMBEDDING: settings.embed_lr,
            Role.HEAD: settings.head_lr,
            Role.EXPERT: settings.expert_lr,
            Role.ADAPTER: settings.adapter_lr,
        }
        own_rate = own_rates.get(role)
        if own_rate is not None:
            return own_rate
        if role in HIDDEN or isinstance(self.rule(role), AdamH):
            return self.lr
        if role is Role.ADAPTER and settings.name == "adamw":
            return self.lr
        return self.lr if settings.adam_lr is None else settings.adam_lr

    def bind(self, parameters: Mapping[str, Tensor], specs: Mapping[str, Spec]) -> None:
        """Take charge of the trainable parameters that this rank holds, and allocate their state."""
        self.parameters = dict(parameters)
        self.groups: dict[Role, ParameterGroup] = {}
        self.unit_axes: dict[str, int] = {}
        for name in parameters:
            spec = specs[name]
            if spec.role not in self.groups:
                self.groups[spec.role] = ParameterGroup(self.rule(spec.role), self.peak_rate(spec.role))
            self.groups[spec.role].names.append(name)
            if spec.unit_axis is not None:
                self.unit_axes[name] = spec.unit_axis

        self.masters: dict[str, Tensor] = {}
        """What the rules update: the parameters themselves or, when offloading, their fp32 copies on the host."""
        self.host_gradients: dict[str, Tensor] = {}
        """The step's gradients in fp32 when offloading; otherwise empty."""
        for name, parameter in parameters.items():
            if self.settings.offload:
                self.masters[name] = _host_copy(parameter)
                self.host_gradients[name] = torch.zeros_like(self.masters[name])
            else:
                self.masters[name] = parameter.detach()

        self._arriving: tuple[list[str], Callable[[], list[Tensor]]] | None = None
        """The last microbatch's gradients on their way to the host: their names, and what waits for them."""

        self.slots: dict[tuple[str, str], Tensor] = {}
        """The rules' state, by parameter name and slot."""
        for group in self.groups.values():
            for name in group.names:
                for slot, tensor in group.rule.new_state(self.masters[name]).items():
                    self.slots[name, slot] = tensor

    def check_start(self) -> None:
        """Refuse a matrix that starts at zero under a rule that keeps its norm."""
        for group in self.groups.values():
            if not isinstance(group.rule, AdamH | MuonH):
                continue
            for name in group.names:
                if not vector_norms(self.masters[name], MATRIX_AXES).all():
                    raise SettingsError(
                        f"{name} starts at zero, and {self.settings.name} keeps each matrix's norm, so it could "
                        "never move. Use --optim.name muon or adamw, or an initialisation that is not zero."
                    )

    def collect(self) -> None:
        """Call after each backward pass. When offloading, it adds the gradients up on the host and frees the device."""
        # The host adds up the pass before this one while the device is still at work on this one.
        self._add_arrived()
        grads = {}
        for name in self.host_gradients:
            parameter = self.parameters[name]
            if parameter.grad is not None:
                grads[name] = local(parameter.grad)
                parameter.grad = None
        if not grads:
            return
        values = list(grads.values())
        self._arriving = (list(grads), devices.start_fetching(values))
        if not devices.is_accelerator(values[0].device):  # there is nothing to wait for, and they take memory
            self._add_arrived()

    def _add_arrived(self) -> None:
        if self._arriving is None:
            return
        names, wait = self._arriving
        self._arriving = None
        for name, grad in zip(names, wait(), strict=True):
            local(self.host_gradients[name]).add_(grad)

    def gradients(self) -> dict[str, Tensor]:
        """The step's gradients. A missing one counts as zero, so that momentum still moves its parameter."""
        if self.settings.offload:
            self.collect()
            self._add_arrived()
            return self.host_gradients
        gradients = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients[name] = parameter.grad
        return gradients

    def clear_gradients(self) -> None:
        self._arriving = None
        for parameter in self.parameters.values():
            parameter.grad = None
        for total in self.host_gradients.values():
            local(total).zero_()

    def gradient_norm(self) -> float:
        """The L2 norm of all gradients as one vector, over all shards and pipeline stages."""
        squares = list(squared_norms(self.gradients()).values())
        return float(torch.stack(squares).sum()) ** 0.5

    @torch.no_grad()
    def clip_gradients(self, gradient_norm: float) -> None:
        """Scale the gradients down in place if their norm, as `gradient_norm` gave it, is above `optim.clip`."""
        limit = self.settings.clip
        if limit and gradient_norm > limit:
            self.scale_gradients(limit / gradient_norm)

    @torch.no_grad()
    def scale_gradients(self, factor: float) -> None:
        torch._foreach_mul_([local(grad) for grad in self.gradients().values()], factor)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Move the parameters at the learning rates of `step`. The gradients are used as scratch space."""
        gradients = self.gradients()
        factor = self.factor(step)
        for group in self.groups.values():
            weights = [self.masters[name] for name in group.names]
            grads = [gradients[name] for name in group.names]
            state: list[list[Any]] = []
            for slot in group.rule.slots:
                state.append([self.slots.get((name, slot)) for name in group.names])
            group.rule.update(weights, grads, state, group.lr * factor, self.updates)
        for name, axis in self.unit_axes.items():
            lengths = vector_norms(self.masters[name], (axis,))
            local(self.masters[name]).div_(lengths.clamp(min=1e-12))
        self.updates += 1
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        """When offloading, copy the masters to the model's parameters. Never the other way, which would round them."""
        if not self.settings.offload:
            return
        for name, master in self.masters.items():
            # Only pinned memory may be read later. From any other, MPS would read a temporary that has been freed.
            local(self.parameters[name]).copy_(local(master), non_blocking=master.is_pinned())

    def factor(self, step: int) -> float:
        """What the schedule multiplies every peak learning rate by at `step`, from 0."""
        return rate_factor(self.schedule, self.steps, step)

    def describe(self, step: int) -> dict[str, float]:
        """Metrics: the main learning rate, and each other one that differs from it."""
        factor = self.factor(step)
        main = self.lr
        if Role.ADAPTER in self.groups and not any(role in self.groups for role in HIDDEN):
            main = self.groups[Role.ADAPTER].lr  # the matrices, whose rate `lr` is, are frozen
        metrics = {"lr": main * factor}
        for role, group in self.groups.items():
            if group.lr != main:
                metrics[f"lr/{role.value}"] = group.lr * factor
        if self.settings.momentum_warmup:
            last_update = max(0, self.updates - 1)
            metrics["momentum"] = Muon(self.settings).momentum(last_update)
        return metrics

    def state(self) -> dict[str, Tensor]:
        """The rules' state under its names in a checkpoint. The tensors are the live ones, not copies."""
        return {f"{name}/{slot}": tensor for (name, slot), tensor in self.slots.items()}


def _host_copy(parameter: Tensor) -> Tensor:
    master = parameter.detach().to("cpu", torch.float32, copy=True)
    return master.pin_memory() if parameter.is_cuda else master
