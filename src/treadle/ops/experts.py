"""Sending tokens through their experts. N tokens, D width, E experts of inner width I, K choices, R = N * K rows."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.cpu.gradients import Gradients
from treadle.ops.cpu.heap import fresh
from treadle.ops.layers import at_least_fp32, collector_of, product_dtype
from treadle.ops.profiling import profile_range
from treadle.ops.twins import slow

NONE = -1
"""A choice of no expert: what padding makes, and what a rank makes of another rank's experts."""


def run_experts(x: Tensor, choices: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """x [N, D]; choices, weights [N, K]; gate, up [E, I, D]; down [E, D, I] -> the weighted sums [N, D]."""
    x = x.to(product_dtype(x))
    if slow() or not _has_grouped_product(x, gate):
        return _one_by_one(x, choices, weights, gate, up, down)
    if torch.compiler.is_compiling() and x.is_cpu:  # the compiler knows only an accelerator's grouped product
        return torch.compiler.disable(_grouped)(x, choices, weights, gate, up, down)
    return _grouped(x, choices, weights, gate, up, down)


def _has_grouped_product(x: Tensor, stack: Tensor) -> bool:
    has_kernel = x.dtype == torch.bfloat16 or (x.dtype == torch.float32 and x.is_cpu)
    return has_kernel and not x.is_mps and all(size * x.element_size() % 16 == 0 for size in stack.shape[1:])


def _one_by_one(x: Tensor, choices: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for expert, (to_gate, to_up, to_down) in enumerate(zip(gate.unbind(), up.unbind(), down.unbind(), strict=True)):
        tokens, places = (choices == expert).nonzero(as_tuple=True)
        rows = x[tokens]
        result = F.linear(F.silu(F.linear(rows, to_gate)) * F.linear(rows, to_up), to_down)
        total = total.index_add(0, tokens, (weights[tokens, places, None] * result).to(x.dtype))
    return total


def _grouped(x: Tensor, choices: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    with profile_range("experts/dispatch"):
        chosen, experts = choices != NONE, torch.arange(len(gate), device=x.device)
        keys, order = choices.where(chosen, len(gate)).flatten().sort(stable=True)
        ends = torch.searchsorted(keys, experts, right=True, out_int32=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        order = order[: int(ends[-1])] if x.is_cpu else order
    sorting = _Sorting(chosen, order, order // choices.shape[1], places, ends)
    gradients = collector_of(gate) if gate.requires_grad == up.requires_grad == down.requires_grad else None
    return _Grouped.apply(x, weights, gate, up, down, gradients, *sorting)


class _Sorting(NamedTuple):
    """A row for each choice, sorted by expert.

    Choices of NONE sort last, where no product reaches them. A CPU cuts them off. An accelerator would have to wait
    for their number, so it keeps the rows, and what they hold is never read.
    """

    chosen: Tensor
    """[N, K] False for NONE."""
    order: Tensor
    """[R] each row's choice."""
    tokens: Tensor
    """[R] each row's token."""
    places: Tensor
    """[N * K] each choice's row."""
    ends: Tensor
    """[E] where each expert's rows end."""

    def rows(self, x: Tensor) -> Tensor:
        """[N, m] -> [R, m]"""
        return torch.index_select(x, 0, self.tokens, out=fresh(len(self.tokens), x.shape[1], like=x))

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """[R, m] by [E, m, n] -> [R, n], each row by its expert's matrix; or [m, R] by [R, n] -> [E, m, n]."""
        if not len(self.order):
            return a.new_zeros(*(() if b.ndim == 3 else (len(self.ends),)), len(a), b.shape[-1])
        # Cast at each use, as a narrow copy of the experts would otherwise be kept for each microbatch in flight.
        return F.grouped_mm(a, b.to(a.dtype), offs=self.ends)

    def gradient(self, gradients: Gradients | None, stack: Tensor, outputs: Tensor, inputs: Tensor) -> Tensor | None:
        """[R, m] and [R, n] -> the stack's gradient [E, m, n], unless it can be added to its sum at once."""
        if gradients is None:
            return self.product(outputs.T, inputs)
        if first := stack not in gradients.sums:
            gradients.sums[stack] = fresh(*stack.shape, like=inputs)
        ends = self.ends[:-1].tolist()
        pairs = zip(outputs.T.tensor_split(ends, 1), inputs.tensor_split(ends), strict=True)
        for total, (a, b) in zip(gradients.sums[stack], pairs, strict=True):
            total.addmm_(a, b, beta=not first)
        return None

    def by_choice(self, rows: Tensor) -> Tensor:
        """[R, m] -> [N, K, m], with zeros for NONE."""
        if rows.is_cpu:
            rows = F.pad(rows, (0, 0, 0, len(self.places) - len(rows)))
        return torch.where(self.chosen[..., None], rows[self.places.view_as(self.chosen)], 0)

    def by_token(self, rows: Tensor) -> Tensor:
        """[R, m] -> [N, m], the sum of each token's rows. It gathers, as a scatter would add in no fixed order."""
        if not rows.is_cpu:
            return self.by_choice(rows).sum(1, dtype=rows.dtype)  # autocast would widen it
        counts = self.chosen.sum(1)
        return F.embedding_bag(self.places[self.chosen.flatten()], rows, counts.cumsum(0) - counts, mode="sum")


class _Grouped(torch.autograd.Function):
    """Keeps two [R, I] tensors for the backward pass, where autograd would keep four of those and two of [R, D]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor, *others: Any) -> Any:
        ctx.gradients, *indices = others
        sorting, ctx.stacks = _Sorting(*indices), (gate, up, down) if ctx.gradients else (None,) * 3
        with profile_range("experts/dispatch"):
            rows = sorting.rows(x)
            shares = weights.flatten()[sorting.order, None].to(x.dtype)  # [R, 1]
        with profile_range("experts/compute"):
            gates, ups = sorting.product(rows, gate.mT), sorting.product(rows, up.mT)
            del rows
            results = sorting.product(F.silu(gates).mul_(ups).mul_(shares), down.mT)
        ctx.save_for_backward(x, shares, gates, ups, gate, up, down, *indices)
        with profile_range("experts/combine"):
            return sorting.by_token(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, shares, gates, ups, gate, up, down, *indices = ctx.saved_tensors
        sorting, trained = _Sorting(*indices), any(ctx.needs_input_grad[2:5])
        of_gate, of_up, of_down = (partial(sorting.gradient, ctx.gradients, stack) for stack in ctx.stacks)
        d_results = sorting.rows(grad)
        d_inner = sorting.product(d_results, down)
        opened = F.silu(gates)
        inner = opened * ups
        d_weights = sorting.by_choice((d_inner * inner).sum(1, keepdim=True))[..., 0]
        d_down = of_down(d_results, inner.mul_(shares)) if trained else None
        del d_results, inner
        d_ups = opened.mul_(d_inner.mul_(shares))
        d_gates = torch.ops.aten.silu_backward(d_inner.mul_(ups), gates)
        del d_inner
        d_x = sorting.by_token(sorting.product(d_gates, gate)).add_(sorting.by_token(sorting.product(d_ups, up)))
        d_gate = d_up = None
        if trained:
            rows = sorting.rows(x)
            d_gate, d_up = of_gate(d_gates, rows), of_up(d_ups, rows)
        return d_x, d_weights, d_gate, d_up, d_down, None, *[None] * len(indices)


def exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """A projection in fp32, whatever the rest computes in."""
    with torch.autocast(x.device.type, enabled=False) if not x.is_meta else nullcontext():
        return F.linear(at_least_fp32(x), at_least_fp32(weight))
