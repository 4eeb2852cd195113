"""Experts on a CPU that has the kernels. N tokens, D width, E experts of inner width I, K choices, R chosen rows."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.cpu import compiled, processor
from treadle.ops.cpu.casts import joined_cast
from treadle.ops.cpu.compiled import first_order
from treadle.ops.cpu.fused import swiglu, swiglu_backward
from treadle.ops.cpu.heap import fresh
from treadle.ops.cpu.product import LARGE_GROUP, grouped_product, grouped_weight_gradient, kernel_takes_groups
from treadle.ops.profiling import profile_range


class Routes(NamedTuple):
    """A row for each choice of an expert, sorted by expert."""

    order: Tensor
    """[R] each row's place among the flat choices [N * K]."""
    tokens: Tensor
    """[R] each row's token."""
    edges: Tensor
    """[E + 1] where each expert's rows begin."""
    places: Tensor
    """[R] the rows, sorted by token."""
    offsets: Tensor
    """[N] where each token's begin among the places."""

    def rows(self, x: Tensor) -> Tensor:
        """[N, m] -> [R, m]"""
        return torch.index_select(x, 0, self.tokens, out=fresh(len(self.tokens), x.shape[1], like=x))

    def by_token(self, rows: Tensor) -> Tensor:
        """[R, m] -> [N, m], the sum of each token's rows. It gathers, as a scatter would add in no fixed order."""
        return F.embedding_bag(self.places, rows, self.offsets, mode="sum")


def routes_of(choices: Tensor, experts: int) -> Routes:
    """choices [N, K], of which the negative ones are of no expert."""
    is_chosen = choices >= 0
    chosen = is_chosen.flatten().nonzero()[:, 0]
    sorted_choices, by_expert = choices.flatten()[chosen].sort(stable=True)
    edges = torch.searchsorted(sorted_choices, torch.arange(experts + 1))
    if edges[-1] != len(chosen):
        raise IndexError(f"A choice lies outside the {experts} experts.")
    places = torch.empty_like(by_expert).scatter_(0, by_expert, torch.arange(len(chosen)))
    counts = is_chosen.sum(1)
    order = chosen[by_expert]
    return Routes(order, order // choices.shape[1], edges, places, counts.cumsum(0) - counts)


def run_experts(x: Tensor, choices: Tensor, scores: Tensor, stacks: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    """`stacks` are gate, up and down. PyTorch's small products gain nothing from bf16, so those stay in fp32."""
    experts, inner, width = stacks[0].shape
    is_large = choices.numel() * inner * width >= experts * LARGE_GROUP
    gains = processor.current().bf16 and (is_large or compiled.multiplies(dtype))
    if not gains:
        dtype = torch.float32
    with profile_range("experts/dispatch"):
        routes = routes_of(choices, experts)
    return _Experts.apply(x.to(dtype), scores, *stacks, routes)


def _readable_stacks(stacks: tuple[Tensor, ...], x: Tensor, routes: Routes) -> list[Tensor]:
    """Cast to the dtype of x, unless the kernel will round them itself, which spares a copy of most of the model."""
    experts, inner, width = stacks[0].shape
    if stacks[0].dtype == torch.float32 and kernel_takes_groups(x.dtype, len(routes.order), experts, inner * width):
        return list(stacks)
    return [joined_cast([stack], x.dtype) for stack in stacks]


class _Experts(torch.autograd.Function):
    """Keeps two [R, I] tensors for the backward pass. Each `del` frees a large temporary before the next is made."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scores: Tensor, gate: Tensor, up: Tensor, down: Tensor, routes: Routes) -> Tensor:
        ctx.routes = routes
        ctx.stacks = (gate, up, down)  # and not their casts, which FSDP could not free
        gate, up, down = _readable_stacks(ctx.stacks, x, routes)
        with profile_range("experts/dispatch"):
            rows = routes.rows(x)
            row_scores = scores.flatten()[routes.order].float()  # [R]
        with profile_range("experts/compute"):
            gates = grouped_product(rows, gate.mT, routes.edges)  # [R, I]
            ups = grouped_product(rows, up.mT, routes.edges)
            del rows
            outputs = grouped_product(swiglu(gates, ups, row_scores), down.mT, routes.edges)  # [R, D]
        ctx.save_for_backward(x, scores, row_scores, gates, ups)
        with profile_range("experts/combine"):
            return routes.by_token(outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scores, row_scores, gates, ups = ctx.saved_tensors
        routes, edges = ctx.routes, ctx.routes.edges
        gate, up, down = _readable_stacks(ctx.stacks, x, routes)
        gate_trains, up_trains, down_trains = ctx.needs_input_grad[2:5]
        d_gate = d_up = d_down = None

        d_outputs = routes.rows(grad)
        if down_trains:
            d_down = grouped_weight_gradient(d_outputs, swiglu(gates, ups, row_scores), edges)
        d_inner = grouped_product(d_outputs, down, edges)
        del d_outputs
        d_gates, d_ups, d_row_scores = swiglu_backward(d_inner, gates, ups, row_scores)
        del d_inner
        d_scores = d_row_scores.new_zeros(scores.numel()).index_copy_(0, routes.order, d_row_scores)

        d_rows = grouped_product(d_gates, gate, edges)
        d_x = routes.by_token(grouped_product(d_ups, up, edges, add_to=d_rows))
        del d_rows
        rows = routes.rows(x)
        if gate_trains:
            d_gate = grouped_weight_gradient(d_gates, rows, edges)
        if up_trains:
            d_up = grouped_weight_gradient(d_ups, rows, edges)
        return d_x, d_scores.view(scores.shape), d_gate, d_up, d_down, None
