"""Adding a weight's gradient straight into its sum, which saves a tensor and a pass for each microbatch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from treadle.ops.cpu.heap import fresh


class Gradients:
    """A sum for each weight. Each is allocated only when the backward pass reaches it and has freed activations."""

    def __init__(self) -> None:
        self.sums: dict[Tensor, Tensor] = {}

    def add(self, weight: Tensor, gradient: Tensor) -> None:
        """The gradient may become the sum, so the caller must have no further use for it."""
        if weight in self.sums:
            self.sums[weight].add_(gradient)
        else:
            self.sums[weight] = gradient

    def add_product(self, weight: Tensor, a: Tensor, b: Tensor) -> None:
        """Add the gradient a @ b without making it."""
        if weight in self.sums:
            self.sums[weight].addmm_(a, b)
        else:
            self.sums[weight] = torch.mm(a, b, out=fresh(*weight.shape, like=a))

    def deliver(self) -> None:
        """Moves each sum into its weight's `.grad`."""
        while self.sums:
            weight, total = self.sums.popitem()
            if weight.grad is None:
                weight.grad = total
            else:
                weight.grad.add_(total)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Operators that run in this block, in this thread, may add here and give autograd nothing.

        Hooks on the weight then do not fire, so sharding and pipelines, which rely on them, do without it.
        """
        token = collector.set(self)
        try:
            yield
        finally:
            collector.reset(token)


collector: ContextVar[Gradients | None] = ContextVar("collector", default=None)
