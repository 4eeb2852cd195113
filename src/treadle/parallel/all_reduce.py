"""Adding up a gradient over the ranks that hold a copy of its parameter, or of the same shard of it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from treadle import collectives

BUCKET_BYTES = 2**22
"""Smaller gradients travel together, as each message has a fixed cost. Larger ones are added up in place."""


class Bucket(NamedTuple):
    group: collectives.Group
    names: list[str]


class GradientAllReduce:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        """Every rank calls this with the trained parameters that it holds."""
        self.parameters = parameters
        self.buckets = list(_buckets(parameters))
        self._sent: list[tuple[Any, Tensor, list[Tensor]]] = []
        """For each bucket under way: what waits for it, its flat tensor, and the gradients that are in it."""

    @contextmanager
    def sending_early(self) -> Iterator[None]:
        """Around a step's last backward pass: each bucket leaves once it is complete, in one order on all ranks."""
        complete: dict[str, Tensor] = {}

        def on_gradient(name: str, parameter: Tensor) -> None:
            if parameter.grad is not None:
                complete[name] = parameter.grad
            for bucket in self.buckets[len(self._sent) :]:
                if not all(member in complete for member in bucket.names):
                    break
                self._send_next(complete)

        hooks = []
        for name, parameter in self.parameters.items():
            hooks.append(parameter.register_post_accumulate_grad_hook(partial(on_gradient, name)))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def add_up(self, gradients: Mapping[str, Tensor]) -> None:
        """Send the buckets that have not left yet, and wait until every gradient holds its sum."""
        while len(self._sent) < len(self.buckets):
            self._send_next(gradients)
        while self._sent:
            pending, flat, grads = self._sent.pop(0)
            pending.wait()
            if flat is not grads[0]:
                totals = flat.split([grad.numel() for grad in grads])
                for grad, total in zip(grads, totals, strict=True):
                    grad.copy_(total.view_as(grad))

    def _send_next(self, gradients: Mapping[str, Tensor]) -> None:
        group, names = self.buckets[len(self._sent)]
        grads = [collectives.local(gradients[name]) for name in names]
        flat = grads[0].contiguous() if len(grads) == 1 else torch.cat([grad.flatten() for grad in grads])
        self._sent.append((dist.all_reduce(flat, group=group, async_op=True), flat, grads))


def _buckets(parameters: Mapping[str, Tensor]) -> Iterator[Bucket]:
    """Copies are found by asking who holds what, which covers replicas, experts and a pipeline's tied ends alike."""
    own = []
    for name, parameter in reversed(list(parameters.items())):  # the order in which gradients become complete
        rows = collectives.local_rows(parameter)
        if rows:
            own.append((name, rows))
    holders = defaultdict(list)
    for rank, parts in enumerate(collectives.gather(own)):
        for part in parts:
            holders[part].append(rank)
    names = defaultdict(list)
    for (name, _), holding in holders.items():
        names[tuple(holding)].append(name)
    for ranks in sorted(names):
        if len(ranks) == 1:
            continue
        # Every rank must take part in making a group, member or not.
        group = None if len(ranks) == collectives.ranks() else dist.new_group(list(ranks))
        if collectives.rank() in ranks:
            nbytes = {name: collectives.local(parameters[name]).nbytes for name in names[ranks]}
            yield from _fill_buckets(group, nbytes)


def _fill_buckets(group: collectives.Group, nbytes: Mapping[str, int]) -> Iterator[Bucket]:
    small: list[str] = []
    filled = 0
    for name, size in nbytes.items():
        if size >= BUCKET_BYTES:
            yield Bucket(group, [name])
            continue
        small.append(name)
        filled += size
        if filled >= BUCKET_BYTES:
            yield Bucket(group, small)
            small, filled = [], 0
    if small:
        yield Bucket(group, small)
