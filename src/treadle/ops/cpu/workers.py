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
from treadle.ops.cpu.gradients import Gradients

T = TypeVar("T")
Forward = Callable[[Batch], tuple[Tensor, T]]
"""Gives a microbatch's loss, and whatever else is wanted of it."""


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
        for gradients, _ in by_worker:
            gradients.deliver()
        in_order = []
        for index in range(len(batches)):
            turn, worker = divmod(index, self.count)
            _, results = by_worker[worker]
            in_order.append(results[turn])
        return in_order

    def _work(self, batches: Sequence[Batch], forward: Forward[T], cores: int) -> tuple[Gradients, list[T]]:
        # A new thread sets its own count up when it is first asked. Asking first keeps that from undoing ours.
        if torch.get_num_threads() != cores:
            torch.set_num_threads(cores)
        gradients = Gradients()
        results = []
        for batch in batches:
            loss, result = forward(batch)
            results.append(result)
            self._backward(loss, gradients)
        return gradients, results

    def _backward(self, loss: Tensor, gradients: Gradients) -> None:
        # Not loss.backward(), which would add to the `.grad` that all workers share.
        with gradients.collecting():
            grads = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        for parameter, grad in zip(self.parameters, grads, strict=True):
            if grad is None:  # unused, or added directly by its operator
                continue
            if parameter not in gradients.sums:
                # This one becomes the sum. Copy it, as autograd may give a view, or one tensor for two parameters.
                grad = torch.empty_like(parameter).copy_(grad)
            gradients.add(parameter, grad)
