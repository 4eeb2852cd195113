"""Sending tokens through their experts. N tokens, D width, E experts of inner width I, K choices, R = N * K rows."""

from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops import device as devices
from treadle.ops import kernels
from treadle.ops.cpu import experts as cpu_experts
from treadle.ops.cpu.heap import fresh, is_plain
from treadle.ops.layers import at_least_fp32, by_kernel, linear, product_dtype
from treadle.ops.profiling import profile_range
from treadle.ops.twins import slow

NONE = -1
"""A choice of no expert: what padding makes, and what a rank makes of another rank's experts."""


def run_experts(
    x: Tensor, choices: Tensor, scores: Tensor, gate: Tensor, up: Tensor, down: Tensor, gate_up: Tensor | None = None
) -> Tensor:
    """Each token's sum of its chosen experts' outputs, each times the router's score for it.

    x [N, D]; choices, scores [N, K]; gate, up [E, I, D]; down [E, D, I] -> [N, D].
    If the caller has gate and up joined, as `gate_up` [E, 2 * I, D], six products do the work of nine.
    """
    if by_kernel(x) and all(is_plain(stack) and stack.dtype == torch.float32 for stack in (gate, up, down)):
        return cpu_experts.run_experts(x, choices, scores, (gate, up, down), product_dtype(x)).to(x.dtype)
    x = x.to(product_dtype(x))
    if slow():
        return _one_by_one(x, choices, scores, gate, up, down)
    stacks = (gate, up, down) if gate_up is None else (gate_up, None, down)
    if torch.compiler.is_compiling() and _on_cpu(x):  # there the number of rows depends on the data
        return torch.compiler.disable(_grouped)(x, choices, scores, *stacks)
    return _grouped(x, choices, scores, *stacks)


def _on_cpu(x: Tensor) -> bool:
    return not devices.is_accelerator(x.device)


def _has_grouped_product(x: Tensor, stack: Tensor) -> bool:
    if kernels.current().experts != "grouped" or x.is_mps:
        return False
    dtypes = (torch.bfloat16, torch.float32) if _on_cpu(x) else (torch.bfloat16,)
    aligned = all(size * x.element_size() % 16 == 0 for size in stack.shape[1:])  # the kernel wants 16-byte strides
    return x.dtype in dtypes and aligned


def _product_by_expert(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """A grouped product as a loop, with `ends` on the host."""
    spans = [slice(start, stop) for start, stop in pairwise([0, *ends.tolist()])]
    result = _empty_product(a, b, ends)
    for expert, rows in enumerate(spans):
        if b.ndim == 3:
            torch.mm(a[rows], b[expert], out=result[rows])
        else:
            torch.mm(a[:, rows], b[rows], out=result[expert])
    return result


def _empty_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    if b.ndim == 3:
        return a.new_empty(a.shape[0], b.shape[-1])
    return a.new_empty(ends.shape[0], a.shape[0], b.shape[-1])


# As one operator, the loop leaves a compiled block whole.
_product_operator = torch.library.custom_op("treadle::product_by_expert", _product_by_expert, mutates_args=())
_product_operator.register_fake(_empty_product)


@torch.library.custom_op("treadle::rows_again", mutates_args=())
def _rows_again(x: Tensor, tokens: Tensor, grad: Tensor) -> Tensor:
    """x[tokens], gathered again in the backward pass.

    `grad` is not used. Without it, the compiler would store the forward pass's rows to save this work.
    """
    return x.index_select(0, tokens)


_rows_again.register_fake(lambda x, tokens, grad: x.new_empty(tokens.shape[0], x.shape[1]))


def _one_by_one(x: Tensor, choices: Tensor, scores: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The definition."""
    total = torch.zeros_like(x)
    experts = zip(gate.unbind(), up.unbind(), down.unbind(), strict=True)
    for expert, (gate_weight, up_weight, down_weight) in enumerate(experts):
        tokens, columns = (choices == expert).nonzero(as_tuple=True)
        rows = x[tokens]
        inner = F.silu(F.linear(rows, gate_weight)) * F.linear(rows, up_weight)
        outputs = scores[tokens, columns, None] * F.linear(inner, down_weight)
        total = total.index_add(0, tokens, outputs.to(x.dtype))
    return total


def _grouped(x: Tensor, choices: Tensor, scores: Tensor, gate: Tensor, up: Tensor | None, down: Tensor) -> Tensor:
    """Sorts the tokens by expert, and runs each expert on its own rows. Without `up`, `gate` is the two joined."""
    with profile_range("experts/dispatch"):
        sorting = _sort_by_expert(choices, len(gate))
    if not _has_grouped_product(x, down):  # the layer's one wait for the device, which serves all of its products
        sorting = sorting._replace(ends=sorting.ends.cpu().long())
    return _Grouped.apply(x, scores, gate, up, down, *sorting)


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
    """[E] where each expert's rows end: in int32 for the grouped kernel, or in int64 on the host for a loop."""

    @property
    def runs_as_loop(self) -> bool:
        return self.ends.dtype == torch.int64

    def rows(self, x: Tensor) -> Tensor:
        """[N, m] -> [R, m]"""
        if not _on_cpu(x):
            return x.index_select(0, self.tokens)
        return torch.index_select(x, 0, self.tokens, out=fresh(len(self.tokens), x.shape[1], like=x))

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """[R, m] by [E, m, n] -> [R, n], each row by its expert's matrix; or [m, R] by [R, n] -> [E, m, n]."""
        if self.order.shape[0] == 0:
            return _empty_product(a, b, self.ends).zero_()
        b = b.to(a.dtype)
        if self.runs_as_loop:
            loop = _product_operator if torch.compiler.is_compiling() else _product_by_expert
            return loop(a, b, self.ends)
        return F.grouped_mm(a, b, offs=self.ends)

    def gradient(self, d_outputs: Tensor, inputs: Tensor) -> Tensor:
        """[R, m] and [R, n] -> a stack's gradient [E, m, n]."""
        gradient = self.product(d_outputs.T, inputs)
        if self.runs_as_loop or _on_cpu(inputs):
            return gradient
        # On a B200 the kernel is reported to leave the result of an expert without tokens unwritten.
        has_tokens = self.ends > F.pad(self.ends[:-1], (1, 0))
        return gradient.masked_fill_(~has_tokens[:, None, None], 0)

    def by_choice(self, rows: Tensor) -> Tensor:
        """[R, m] -> [N, K, m], with zeros for NONE."""
        if _on_cpu(rows):  # put back the rows that were cut off
            rows = F.pad(rows, (0, 0, 0, len(self.places) - len(rows)))
        return torch.where(self.chosen[..., None], rows[self.places.view_as(self.chosen)], 0)

    def by_token(self, rows: Tensor) -> Tensor:
        """[R, m] -> [N, m], the sum of each token's rows. It gathers, as a scatter would add in no fixed order."""
        if not _on_cpu(rows):
            return self.by_choice(rows).sum(1, dtype=rows.dtype)  # autocast would widen it
        counts = self.chosen.sum(1)
        offsets = counts.cumsum(0) - counts
        return F.embedding_bag(self.places[self.chosen.flatten()], rows, offsets, mode="sum")


def _sort_by_expert(choices: Tensor, experts: int) -> _Sorting:
    device = choices.device
    chosen = choices != NONE
    sorted_choices, order = choices.where(chosen, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_choices, torch.arange(experts, device=device), right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=device))  # its inverse
    if _on_cpu(choices):
        order = order[: int(ends[-1])]
    tokens = order // choices.shape[1]
    return _Sorting(chosen, order, tokens, places, ends)


class _Grouped(torch.autograd.Function):
    """Keeps two [R, I] tensors for the backward pass, where autograd would keep four of those and two of [R, D].

    Each `del` frees a large temporary before the next is made.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scores: Tensor, gate: Tensor, up: Tensor | None, down: Tensor, *indices: Tensor
    ) -> Tensor:
        sorting = _Sorting(*indices)
        ctx.compiled = torch.compiler.is_compiling()
        with profile_range("experts/dispatch"):
            rows = sorting.rows(x)
            row_scores = scores.flatten()[sorting.order, None].to(x.dtype)  # [R, 1]
        with profile_range("experts/compute"):
            first = sorting.product(rows, gate.mT)
            second = None if up is None else sorting.product(rows, up.mT)
            del rows
            gates, ups = _gates_and_ups(first, second)  # [R, I]
            outputs = sorting.product(F.silu(gates).mul_(ups).mul_(row_scores), down.mT)  # [R, D]
        ctx.save_for_backward(x, row_scores, first, second, gate, up, down, *indices)
        with profile_range("experts/combine"):
            return sorting.by_token(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, row_scores, first, second, gate, up, down, *indices = ctx.saved_tensors
        gates, ups = _gates_and_ups(first, second)
        sorting = _Sorting(*indices)
        experts_train = any(ctx.needs_input_grad[2:5])
        d_gate = d_up = d_down = None

        # Through outputs = (inner * row_scores) @ down.mT
        d_outputs = sorting.rows(grad)
        d_inner = sorting.product(d_outputs, down)
        activated = F.silu(gates)
        inner = activated * ups
        d_scores = sorting.by_choice((d_inner * inner).sum(1, keepdim=True))[..., 0]
        if experts_train:
            d_down = sorting.gradient(d_outputs, inner.mul_(row_scores))
        del d_outputs, inner

        # Through inner = silu(gates) * ups
        d_inner.mul_(row_scores)
        d_ups = activated.mul_(d_inner)
        d_gates = torch.ops.aten.silu_backward(d_inner.mul_(ups), gates)
        del d_inner

        # Through gates = rows @ gate.mT and ups = rows @ up.mT
        if up is None:
            d_gates = torch.cat([d_gates, d_ups], dim=1)
        d_x = sorting.by_token(sorting.product(d_gates, gate))
        if up is not None:
            d_x.add_(sorting.by_token(sorting.product(d_ups, up)))
        if experts_train:
            rows = _rows_again(x, sorting.tokens, grad) if ctx.compiled else sorting.rows(x)
            d_gate = sorting.gradient(d_gates, rows)
            if up is not None:
                d_up = sorting.gradient(d_ups, rows)
        d_indices = [None] * len(indices)
        return d_x, d_scores, d_gate, d_up, d_down, *d_indices


def _gates_and_ups(first: Tensor, second: Tensor | None) -> tuple[Tensor, ...]:
    """From two products, or from the one of a joined stack."""
    return first.chunk(2, dim=1) if second is None else (first, second)


def exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """A projection in fp32, whatever the rest computes in."""
    no_autocast = nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
    with no_autocast:
        return linear(at_least_fp32(x), at_least_fp32(weight))
