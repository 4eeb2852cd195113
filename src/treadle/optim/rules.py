"""Update rules. Each works in place on a list of parameters of one role, which may be sharded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from treadle.collectives import local, map_matrices, owners, vector_norms
from treadle.ops.device import compute_dtype
from treadle.ops.twins import slow
from treadle.optim.newton_schulz import MUON_ROUNDS, MUONH_ROUNDS, newton_schulz
from treadle.settings.optim import OptimSettings

MATRIX_AXES = (-2, -1)
STACK_VALUES = 2**24
"""Bounds the scratch memory of one batched Newton-Schulz iteration."""


class Rule:
    slots: tuple[str, ...] = ()
    """The tensors of state that each parameter has. They start at zero."""

    def __init__(self, settings: OptimSettings, decay: float = 0.0) -> None:
        self.settings, self.decay = settings, decay

    def update(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, t: int) -> None:
        """`state` has a list for each slot; `t` counts the updates before this one."""
        raise NotImplementedError


class AdamW(Rule):
    slots = ("exp_avg", "exp_avg_sq")

    def update(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, t: int) -> None:
        w, g, m, v = ([local(x) for x in tensors] for tensors in (weights, grads, *state))
        s = self.settings
        if slow():
            for weight, grad, mean, square in zip(w, g, m, v, strict=True):
                weight.mul_(1 - lr * self.decay).sub_(self.direction(grad, mean, square, t), alpha=lr)
            return
        steps = [torch.full((), t + 1.0, device=w[0].device)] * len(w)
        # Called directly, as importing torch.optim's classes takes longer than a small run's first hundred steps.
        torch._fused_adamw_(
            w, g, m, v, [], steps,
            lr=lr, beta1=s.beta1, beta2=s.beta2, weight_decay=self.decay, eps=s.eps, amsgrad=False, maximize=False,
        )  # fmt: skip

    def direction(self, grad: Tensor, mean: Tensor, square: Tensor, t: int) -> Tensor:
        s = self.settings
        mean.lerp_(grad, 1 - s.beta1)
        square.mul_(s.beta2).addcmul_(grad, grad, value=1 - s.beta2)
        return (mean / (1 - s.beta1 ** (t + 1))).div_((square / (1 - s.beta2 ** (t + 1))).sqrt_().add_(s.eps))


class AdamH(AdamW):
    def update(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, t: int) -> None:
        for weight, grad, mean, square in zip(weights, grads, *state, strict=True):
            local(grad).copy_(self.direction(local(grad), local(mean), local(square), t))
            sphere_step(weight, grad, lr)


class Muon(Rule):
    slots = ("momentum",)
    default_rounds = MUON_ROUNDS

    def update(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, t: int) -> None:
        s, mu = self.settings, self.momentum(t)
        g, m = [local(x) for x in grads], [local(x) for x in state[0]]
        torch._foreach_lerp_(m, g, 1 - mu)
        torch._foreach_lerp_(g, m, mu if s.nesterov else 1.0)
        given = s.ns_coefficients or self.default_rounds
        rounds = [given[min(n, len(given) - 1)] for n in range(s.ns_steps)]
        dtype = getattr(torch, s.ns_dtype) if s.ns_dtype else compute_dtype(g[0].device)
        iterate = partial(newton_schulz, rounds=rounds, eps=self.eps(mu), dtype=dtype)
        for alike in _by_shape(grads):
            for index, direction in zip(alike, map_matrices(iterate, [grads[i] for i in alike]), strict=True):
                self.move(weights[index], direction, lr)

    def momentum(self, t: int) -> float:
        s = self.settings
        warmed = min(t / s.momentum_warmup, 1) if s.momentum_warmup else 1
        return s.momentum - (s.momentum - s.momentum_start) * (1 - warmed)

    def eps(self, mu: float) -> float:
        return self.settings.ns_eps

    def move(self, weight: Tensor, direction: Tensor, lr: float) -> None:
        rows, columns = weight.shape[-2:]
        if self.decay:
            local(weight).mul_(1 - lr * self.decay)
        local(weight).sub_(local(direction), alpha=lr * max(1, rows / columns) ** 0.5)


class MuonH(Muon):
    default_rounds = MUONH_ROUNDS

    def eps(self, mu: float) -> float:
        # MuonH is defined on a sum of gradients. The buffer holds their average, which is 1 - mu times that.
        return self.settings.ns_eps * (1 - mu)

    def move(self, weight: Tensor, direction: Tensor, lr: float) -> None:
        sphere_step(weight, direction, lr)


def sphere_step(weight: Tensor, direction: Tensor, lr: float) -> None:
    """Move each matrix by `lr` times its norm, then scale it back to that norm."""
    radius = vector_norms(weight, MATRIX_AXES)
    local(weight).addcmul_(local(direction), radius / vector_norms(direction, MATRIX_AXES).clamp(min=1e-10), value=-lr)
    local(weight).mul_(radius / vector_norms(weight, MATRIX_AXES).clamp(min=1e-10))


def _by_shape(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.shape, getattr(tensor, "placements", None)].append(index)
    for (shape, _), indices in groups.items():
        size = 1 if slow() else max(1, STACK_VALUES // shape.numel()) * owners(tensors[indices[0]])
        yield from (indices[start : start + size] for start in range(0, len(indices), size))
