"""Expert parallelism: tokens travel to the ranks that hold their experts. N tokens, D width, K choices, X ranks."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.ops.experts import NONE
from treadle.ops.kernels import compiled, rows_vary
from treadle.ops.profiling import profile_range
from treadle.parallel.recompute import exchange_once

Move = Callable[[Tensor], Tensor]


class Dispatch:
    """Stands in for the `forward` of routed experts, whose weights are then cut by expert over the group."""

    def __init__(self, experts: nn.Module, group: dist.ProcessGroup, transport: str) -> None:
        self.experts = experts
        self.group = group
        self.transport = self._ring if transport == "ring" else self._all_to_all
        # This rank holds `count` experts, from number `first` on.
        self.count = len(next(experts.parameters())) // group.size()
        self.first = group.rank() * self.count
        # A copy that still has the experts' own `forward`. It is given this rank's weights at each call.
        self.plain = copy.deepcopy(experts).to("meta")
        self.plain.forward = compiled(self.plain.forward)

    @torch.compiler.disable
    def __call__(self, x: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
        """x [N, D]; choices, gates [N, K] -> [N, D]"""
        return self.transport(x, choices, gates)

    def _own_experts(self, x: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
        choices = choices - self.first
        choices = choices.where((choices >= 0) & (choices < self.count), NONE)
        own = {name: stack.to_local() for name, stack in self.experts.named_parameters()}  # type: ignore[attr-defined]
        rows_vary(x, choices, gates)
        return torch.func.functional_call(self.plain, own, (x, choices, gates))

    def _all_to_all(self, x: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
        """A token goes once to each rank that has any of its experts."""
        size = self.group.size()
        with profile_range("experts/dispatch"):
            owners = choices.div(self.count, rounding_mode="floor")  # NONE stays negative
            wanted = (owners == torch.arange(size, device=x.device)[:, None, None]).any(-1)  # [X, N]
            tokens = wanted.nonzero()[:, 1]
            sent = wanted.sum(1)  # [X]
            received = exchange_once(lambda: self._send_rows([1] * size, [1] * size, sent))
            sent_counts, received_counts = sent.tolist(), received.tolist()
            there = partial(self._send_rows, sent_counts, received_counts)
            back = partial(self._send_rows, received_counts, sent_counts)
            # No token goes twice to one rank. So sums that take a rank at a time have a fixed order.
            tokens_by_rank = tokens.split(sent_counts)
            leaving = [_select(values, tokens_by_rank) for values in (x, choices, gates)]
            arrived = _Exchange.apply(there, back, *leaving)
        results = self._own_experts(*arrived)
        with profile_range("experts/combine"):
            (results,) = _Exchange.apply(back, there, results)
            total = results.new_zeros(x.shape)
            for own, part in zip(tokens_by_rank, results.split(sent_counts), strict=True):
                total.index_add_(0, own, part)
            return total

    def _ring(self, x: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
        """Every token goes to every rank. Sizes do not depend on the routing."""
        with profile_range("experts/dispatch"):
            longest = exchange_once(lambda: int(self._gather(choices.new_tensor([len(x)])).max()))
            padding = (0, 0, 0, longest - len(x))
            padded = F.pad(x, padding), F.pad(choices, padding, value=NONE), F.pad(gates, padding)
            arrived = _Exchange.apply(self._gather, self._scatter_sums, *padded)
        results = self._own_experts(*arrived)
        with profile_range("experts/combine"):
            (total,) = _Exchange.apply(self._scatter_sums, self._gather, results)
            return total[: len(x)]

    def _send_rows(self, sent: Sequence[int], received: Sequence[int], rows: Tensor) -> Tensor:
        """An all-to-all. `sent` and `received` count the rows for each rank and from each."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), list(received), list(sent), self.group)
        return arrived

    def _gather(self, rows: Tensor) -> Tensor:
        arrived = rows.new_empty(self.group.size() * len(rows), *rows.shape[1:])
        dist.all_gather(list(arrived.chunk(self.group.size())), rows.contiguous(), self.group)
        return arrived

    def _scatter_sums(self, rows: Tensor) -> Tensor:
        parts = list(rows.contiguous().chunk(self.group.size()))
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, parts, group=self.group)
        return own


def _select(values: Tensor, tokens_by_rank: Sequence[Tensor]) -> Tensor:
    return torch.cat([values.index_select(0, tokens) for tokens in tokens_by_rank])


class _Exchange(torch.autograd.Function):
    """Moves tensors between ranks, and their gradients back. As one node, so that all ranks keep one order."""

    @staticmethod
    def forward(ctx: Any, there: Move, back: Move, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.back = back
        ctx.save_for_backward(torch.empty(0))
        arrived = exchange_once(lambda: [there(tensor) for tensor in tensors])
        return tuple(tensor.detach() for tensor in arrived)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # so that every rank recomputes the block now, whatever tokens it was sent
        returned = []
        for grad, needed in zip(grads, ctx.needs_input_grad[2:], strict=True):
            returned.append(ctx.back(grad) if needed else None)
        return None, None, *returned
