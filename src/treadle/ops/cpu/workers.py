"""Running a step's microbatches side by side on a CPU, each on cores of its own.

The operators of a small model are too short to divide among cores: a second core adds half to the speed, or less.
Whole microbatches divide well. Each worker adds up its own gradients, and those are added in a fixed order, so the
result never depends on which worker finishes first.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.ops.cpu.heap import fresh

T = TypeVar("T")
Forward = Callable[[Batch], tuple[Tensor, T]]
"""Gives a microbatch's loss, and whatever else is wanted of it."""
Sums = dict[nn.Parameter, Tensor]


class Workers:
    def __init__(self, count: int, parameters: Sequence[nn.Parameter]) -> None:
        self.count = count
        self.parameters = parameters
        self._pool = ThreadPoolExecutor(count - 1, "worker")  # the calling thread is worker 0

    def backward(self, batches: Sequence[Batch], forward: Forward[T]) -> list[T] | None:
        """Sets each `.grad`, and returns what else `forward` gave, in order.

        If the passes draw random numbers, as dropout does, the workers would race for them. Then nothing is changed
        and the answer is None.
        """
        cores = torch.get_num_threads()
        rng_state = torch.get_rng_state()
        # The microbatches are dealt out in turn, like cards.
        dealt = [batches[worker :: self.count] for worker in range(self.count)]
        work = partial(self._work, forward=forward, cores=max(1, cores // self.count))
        futures = [self._pool.submit(copy_context().run, work, own_batches) for own_batches in dealt[1:]]
        try:
            by_worker = [work(dealt[0])]
            by_worker.extend(future.result() for future in futures)
        finally:
            wait(futures)  # after an error too, so that no thread is still using the model
            torch.set_num_threads(cores)

        if not torch.equal(rng_state, torch.get_rng_state()):
            torch.set_rng_state(rng_state)
            return None
        self._deliver([sums for sums, _ in by_worker])
        in_order = []
        for index in range(len(batches)):
            turn, worker = divmod(index, self.count)
            _, results = by_worker[worker]
            in_order.append(results[turn])
        return in_order

    def _work(self, batches: Sequence[Batch], forward: Forward[T], cores: int) -> tuple[Sums, list[T]]:
        # A new thread sets its own count up when it is first asked. Asking first keeps that from undoing ours.
        if torch.get_num_threads() != cores:
            torch.set_num_threads(cores)
        sums: Sums = {}
        results = []
        for batch in batches:
            loss, result = forward(batch)
            results.append(result)
            # Not loss.backward(), which would add to the `.grad` that all workers share.
            grads = list(torch.autograd.grad(loss, self.parameters, allow_unused=True))
            for parameter in reversed(self.parameters):
                grad = grads.pop()  # so that each is freed once it has been added
                if grad is not None:
                    sums[parameter] = _total([sums[parameter], grad]) if parameter in sums else grad
        return sums, results

    def _deliver(self, by_worker: list[Sums]) -> None:
        for parameter in self.parameters:
            parts = [sums.pop(parameter) for sums in by_worker if parameter in sums]
            if parts:
                parameter.grad = _total(parts)


def _total(parts: list[Tensor]) -> Tensor:
    """In new memory, as autograd may give a view, or one tensor for two parameters."""
    total = fresh(*parts[0].shape, like=parts[0])
    if len(parts) == 1:
        return total.copy_(parts[0])
    torch.add(parts[0], parts[1], out=total)
    for part in parts[2:]:
        total.add_(part)
    return total
