"""The optimizer: a rule and a rate for each role, and the state that goes with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from treadle.collectives import local, squared_norms, vector_norms
from treadle.errors import SettingsError
from treadle.models.parameters import Role, Spec
from treadle.optim.rules import MATRIX_AXES, AdamH, AdamW, Muon, MuonH, Rule
from treadle.optim.schedule import rate_factor, resolve_schedule
from treadle.settings.optim import OptimSettings, ScheduleSettings

HIDDEN = (Role.MATRIX, Role.EXPERT)


@dataclass
class ParameterGroup:
    rule: Rule
    lr: float
    names: list[str] = field(default_factory=list)


class Optimizer:
    """Holds no memory until `bind`. To add an update rule, subclass and override `rule`."""

    def __init__(self, settings: OptimSettings, schedule: ScheduleSettings, steps: int) -> None:
        if settings.lr is None:
            raise SettingsError("optim.lr is not set. Give a peak learning rate.")
        self.settings, self.schedule, self.steps = settings, resolve_schedule(schedule, steps), steps
        self.updates = 0
        """Fewer than the steps taken if some were skipped."""

    def rule(self, role: Role) -> Rule:
        s = self.settings
        if s.name in ("muonh", "adamh"):
            if role in HIDDEN and s.name == "muonh":
                return MuonH(s)
            return AdamH(s) if role in (*HIDDEN, Role.HEAD) else AdamW(s)
        decay = 0.0 if role is Role.VECTOR else s.weight_decay
        return Muon(s, decay) if role in HIDDEN and s.name == "muon" else AdamW(s, decay)

    def peak_rate(self, role: Role) -> float:
        s = self.settings
        own = {Role.EMBEDDING: s.embed_lr, Role.HEAD: s.head_lr, Role.EXPERT: s.expert_lr, Role.ADAPTER: s.adapter_lr}
        main = role in HIDDEN or isinstance(self.rule(role), AdamH) or (role is Role.ADAPTER and s.name == "adamw")
        return next(rate for rate in (own.get(role), None if main else s.adam_lr, s.lr) if rate is not None)

    def bind(self, parameters: Mapping[str, Tensor], specs: Mapping[str, Spec]) -> None:
        """Take charge of the trainable parameters that this rank holds."""
        self.parameters = dict(parameters)
        self.unit_axes = {name: axis for name in parameters if (axis := specs[name].unit_axis) is not None}
        self.groups: dict[Role, ParameterGroup] = {}
        for name in parameters:
            role = specs[name].role
            self.groups.setdefault(role, ParameterGroup(self.rule(role), self.peak_rate(role))).names.append(name)
        offload = self.settings.offload
        self.masters = {name: _host_copy(p) if offload else p.detach() for name, p in parameters.items()}
        """What the rules update: the parameters themselves, or their fp32 copies on the host."""
        self.sums = {name: torch.zeros_like(master) for name, master in self.masters.items() if offload}
        self.slots = {
            (name, slot): torch.zeros_like(self.masters[name])
            for group in self.groups.values()
            for name in group.names
            for slot in group.rule.slots
        }

    def check_start(self) -> None:
        for group in self.groups.values():
            for name in group.names if isinstance(group.rule, AdamH | MuonH) else ():
                if not vector_norms(self.masters[name], MATRIX_AXES).all():
                    raise SettingsError(
                        f"{name} starts at zero, and {self.settings.name} keeps each matrix's norm, so it could "
                        "never move. Use --optim.name muon or adamw, or an initialisation that is not zero."
                    )

    def collect(self) -> None:
        """After each backward pass. When offloading, gradients move to their fp32 sums and leave the device."""
        for name, total in self.sums.items():
            if (grad := self.parameters[name].grad) is not None:
                local(total).add_(local(grad).to("cpu"))
                self.parameters[name].grad = None

    def gradients(self) -> dict[str, Tensor]:
        """The step's sums. A missing gradient counts as zero, so that momentum still moves its parameter."""
        if self.settings.offload:
            self.collect()
            return self.sums
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def clear_gradients(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = None
            if name in self.sums:
                local(self.sums[name]).zero_()

    def gradient_norm(self) -> float:
        return float(torch.stack(list(squared_norms(self.gradients()).values())).sum()) ** 0.5

    @torch.no_grad()
    def clip_gradients(self, gradient_norm: float) -> None:
        """Scale the gradients down in place if their norm, as `gradient_norm` gave it, is above `optim.clip`."""
        limit = self.settings.clip
        if limit and gradient_norm > limit:
            torch._foreach_mul_([local(grad) for grad in self.gradients().values()], limit / gradient_norm)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Move the parameters at the learning rates of `step`. The gradients are used as scratch space."""
        gradients = self.gradients()
        for group in self.groups.values():
            weights, grads = [self.masters[n] for n in group.names], [gradients[n] for n in group.names]
            state = [[self.slots[name, slot] for name in group.names] for slot in group.rule.slots]
            group.rule.update(weights, grads, state, group.lr * self.factor(step), self.updates)
        for name, axis in self.unit_axes.items():
            local(self.masters[name]).div_(vector_norms(self.masters[name], (axis,)).clamp(min=1e-12))
        self.updates += 1
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        """Round offloaded masters into the weights that compute. Masters are never rebuilt from those."""
        for name in self.sums:
            local(self.parameters[name]).copy_(local(self.masters[name]), non_blocking=True)

    def factor(self, step: int) -> float:
        return rate_factor(self.schedule, self.steps, step)

    def describe(self, step: int) -> dict[str, float]:
        """The main rate, and each other one that differs from it."""
        main = self.settings.lr or 0.0
        others = {f"lr/{role.value}": group.lr for role, group in self.groups.items() if group.lr != main}
        figures = {key: lr * self.factor(step) for key, lr in {"lr": main, **others}.items()}
        if self.settings.momentum_warmup:
            figures["momentum"] = Muon(self.settings).momentum(max(0, self.updates - 1))
        return figures

    def state(self) -> dict[str, Tensor]:
        return {f"{name}/{slot}": tensor for (name, slot), tensor in self.slots.items()}


def _host_copy(parameter: Tensor) -> Tensor:
    master = parameter.detach().to("cpu", torch.float32, copy=True)
    return master.pin_memory() if parameter.is_cuda else master
