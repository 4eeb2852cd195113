"""Adding a weight's gradient straight into its sum, which saves a tensor and two passes for each microbatch.

Only the step's own backward pass does so, and only for weights without hooks. Any other, such as an objective's call of
`torch.autograd.grad`, gets its gradients from autograd as usual and changes no sum.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor


class Gradients:
    """A sum for each weight. Each is allocated only when the backward pass reaches it and has freed activations."""

    def __init__(self) -> None:
        self.sums: dict[Tensor, Tensor] = {}

    def add(self, weight: Tensor, gradient: Tensor, scale: float = 1.0) -> None:
        """The gradient may become the sum, so the caller must have no further use for it."""
        if weight in self.sums:
            self.sums[weight].add_(gradient, alpha=scale)
            return
        if scale != 1:
            gradient.mul_(scale)
        self.sums[weight] = gradient.to(weight.dtype)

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
        """Around a backward pass, never a forward pass. On a CPU it runs in this thread, whose operators add here."""
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)


_collector: ContextVar[Gradients | None] = ContextVar("collector", default=None)


def trained(weight: Tensor) -> Tensor | None:
    """What a forward pass keeps in order to find the weight's sum. A saved tensor may come back as another object."""
    return weight if weight.requires_grad and weight.is_leaf else None


def collector_of(weight: Tensor | None) -> Gradients | None:
    """In a backward pass: where this weight's gradient may be added. None if it must go through autograd."""
    if weight is None or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    return _collector.get()


def hand_over(weight: Tensor | None, gradient: Callable[[Tensor | None], Tensor]) -> Tensor | None:
    """What a backward pass returns for a weight. `gradient(total)` adds to `total`, or with None makes a new tensor."""
    gradients = collector_of(weight)
    if gradients is None or weight is None:
        return gradient(None)
    gradients.sums[weight] = gradient(gradients.sums.get(weight)).to(weight.dtype)
    return None
