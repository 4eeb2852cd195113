"""Update rules. Each works in place on a list of parameters of one role, which may be sharded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from treadle.collectives import local, map_matrices, map_parts, owners
from treadle.ops import updates
from treadle.ops.device import compute_dtype
from treadle.ops.twins import slow
from treadle.optim.newton_schulz import MUON_ROUNDS, MUONH_ROUNDS, Round, newton_schulz
from treadle.settings.optim import OptimSettings

STACK_VALUES = 2**24
"""Bounds the scratch memory of one batched Newton-Schulz iteration."""


class Rule:
    slots: tuple[str, ...] = ()
    """Names of the state tensors that each parameter has, as checkpoints store them. They start at zero."""

    def __init__(self, settings: OptimSettings, decay: float = 0.0) -> None:
        """`decay` is the decoupled weight decay."""
        self.settings = settings
        self.decay = decay

    def new_state(self, weight: Tensor) -> dict[str, Tensor]:
        """One parameter's state at the start, by slot."""
        return {slot: torch.zeros_like(weight) for slot in self.slots}

    def update(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, t: int) -> None:
        """`state` has a list for each slot; `t` counts the updates before this one. `grads` may be overwritten."""
        raise NotImplementedError


class AdamW(Rule):
    slots = ("exp_avg", "exp_avg_sq")

    def update(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, t: int) -> None:
        # Adam treats each value on its own, so a rank needs only its shards.
        weights = _local_parts(weights)
        grads = _local_parts(grads)
        exp_avgs = _local_parts(state[0])
        exp_avg_sqs = _local_parts(state[1])
        if slow():
            for weight, grad, exp_avg, exp_avg_sq in zip(weights, grads, exp_avgs, exp_avg_sqs, strict=True):
                weight.mul_(1 - lr * self.decay)
                weight.sub_(self.direction(grad, exp_avg, exp_avg_sq, t), alpha=lr)
            return

        # PyTorch adds 1 to each parameter's count in place, so they cannot share one.
        counts = torch.full((len(weights),), t, dtype=torch.float32, device=weights[0].device)
        adamw(
            weights,
            grads,
            exp_avgs,
            exp_avg_sqs,
            max_exp_avg_sqs=[],
            state_steps=list(counts.unbind()),
            fused=True,
            amsgrad=False,
            beta1=self.settings.beta1,
            beta2=self.settings.beta2,
            lr=lr,
            weight_decay=self.decay,
            eps=self.settings.eps,
            maximize=False,
        )

    def direction(self, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, t: int) -> Tensor:
        """Update the two moments in place, and return Adam's step at a learning rate of 1."""
        beta1, beta2 = self.settings.beta1, self.settings.beta2
        exp_avg.lerp_(grad, 1 - beta1)
        exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        # The moments start at zero, a bias that these divisions correct.
        mean = exp_avg / (1 - beta1 ** (t + 1))
        mean_square = exp_avg_sq / (1 - beta2 ** (t + 1))
        return mean.div_(mean_square.sqrt_().add_(self.settings.eps))


class AdamH(AdamW):
    """Adam's direction, in a step that keeps each matrix's norm."""

    def update(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, t: int) -> None:
        for weight, grad, exp_avg, exp_avg_sq in zip(weights, grads, *state, strict=True):
            if updates.are_compiled():
                # From zero at a learning rate of 1, PyTorch's fused kernel lands on minus Adam's direction.
                downhill = torch.zeros_like(local(grad))
                super().update([downhill], [grad], [[exp_avg], [exp_avg_sq]], 1.0, t)
                updates.compiled_sphere_steps([weight], [downhill], -lr)
            else:
                # The gradient knows how it is sharded, so that the direction's whole norm can be taken there.
                local(grad).copy_(self.direction(local(grad), local(exp_avg), local(exp_avg_sq), t))
                updates.sphere_step(weight, grad, lr)


class Muon(Rule):
    """Momentum, orthogonalised matrix by matrix."""

    slots = ("momentum",)
    default_rounds = MUON_ROUNDS

    def update(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]], lr: float, t: int) -> None:
        momentum = self.momentum(t)
        # What is orthogonalised is Nesterov's look-ahead, or the buffer itself.
        buffer_share = momentum if self.settings.nesterov else 1.0
        dtype = iteration_dtype(self.settings, local(grads[0]).device)
        orthogonalize = partial(newton_schulz, rounds=self._rounds(), eps=self.eps(momentum), dtype=dtype)
        for indices in _stacks(grads):
            stack = [grads[index] for index in indices]
            local_grads = _local_parts(stack)
            buffers = _local_parts([state[0][index] for index in indices])
            if updates.are_compiled():
                # In `dtype` from the first pass on, which halves what is read, written and sent.
                directions = updates.compiled_look_aheads(local_grads, buffers, momentum, buffer_share, dtype)
                directions = map_parts(orthogonalize, directions, stack[0], dtype)
            else:
                torch._foreach_lerp_(buffers, local_grads, 1 - momentum)
                torch._foreach_lerp_(local_grads, buffers, buffer_share)
                directions = map_matrices(orthogonalize, stack, dtype)
            self.move([weights[index] for index in indices], directions, lr)
            del directions  # so that the next stack can take their memory

    def momentum(self, t: int) -> float:
        settings = self.settings
        if t >= settings.momentum_warmup:
            return settings.momentum
        remaining = 1 - t / settings.momentum_warmup
        return settings.momentum - (settings.momentum - settings.momentum_start) * remaining

    def eps(self, momentum: float) -> float:
        return self.settings.ns_eps

    def move(self, weights: list[Tensor], directions: list[Tensor], lr: float) -> None:
        """The weights have one shape."""
        rows, columns = weights[0].shape[-2:]
        # An orthogonal matrix that is tall has rows shorter than 1, which this makes up for.
        shape_factor = max(1, rows / columns) ** 0.5
        for weight, direction in zip(weights, directions, strict=True):
            if self.decay:
                local(weight).mul_(1 - lr * self.decay)
            local(weight).sub_(local(direction), alpha=lr * shape_factor)

    def _rounds(self) -> list[Round]:
        """The coefficients of each iteration. If too few are listed, the last repeat."""
        listed = self.settings.ns_coefficients or self.default_rounds
        last = len(listed) - 1
        return [listed[min(number, last)] for number in range(self.settings.ns_steps)]


class MuonH(Muon):
    """Muon's direction, in a step that keeps each matrix's norm."""

    default_rounds = MUONH_ROUNDS

    def eps(self, momentum: float) -> float:
        # MuonH is defined on a sum of gradients. The buffer holds their average, which is 1 - momentum times that.
        return self.settings.ns_eps * (1 - momentum)

    def move(self, weights: list[Tensor], directions: list[Tensor], lr: float) -> None:
        if updates.are_compiled():
            updates.compiled_sphere_steps(weights, directions, lr)
            return
        for weight, direction in zip(weights, directions, strict=True):
            updates.sphere_step(weight, direction, lr)


def iteration_dtype(settings: OptimSettings, device: torch.device) -> torch.dtype:
    """The dtype of the products of Newton-Schulz."""
    if settings.ns_dtype is None:
        dtype = compute_dtype(device)
        return torch.float32 if dtype == torch.float16 else dtype  # small singular values would underflow
    return getattr(torch, settings.ns_dtype)


def update_dtype(settings: OptimSettings, device: torch.device) -> torch.dtype | None:
    """The dtype of the hidden matrices' directions. None if the device runs only AdamW, which PyTorch has fused."""
    if settings.name == "adamw" or settings.offload:
        return None
    return torch.float32 if settings.name == "adamh" else iteration_dtype(settings, device)


def _local_parts(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [local(tensor) for tensor in tensors]


def _stacks(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Indices of tensors to orthogonalise together: of one shape, sharded alike, and within STACK_VALUES a rank."""
    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        placements = getattr(tensor, "placements", None)
        alike[tensor.shape, placements].append(index)
    for (shape, _), indices in alike.items():
        if slow():
            size = 1
        else:
            per_rank = max(1, STACK_VALUES // shape.numel())
            size = per_rank * owners(tensors[indices[0]])
        for start in range(0, len(indices), size):
            yield indices[start : start + size]
