"""Running a step's microbatches side by side on a CPU, each on cores of its own.

The operators of a small model are too short to divide among cores: a second core adds half to the speed, or less.
Whole microbatches divide well. Each worker adds up its own gradients, and those are added in a fixed order, so the
result never depends on which worker finishes first.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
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
        self.count, self.parameters = count, parameters
        self._others = ThreadPoolExecutor(count - 1, "worker")

    def backward(self, batches: Sequence[Batch], forward: Forward[T]) -> list[T] | None:
        """Sets each `.grad`, and returns what else `forward` gave, in order.

        If the passes draw random numbers, as dropout does, the workers would race for them. Then nothing is changed
        and the answer is None.
        """
        cores, before = torch.get_num_threads(), torch.get_rng_state()
        work = partial(self._work, batches, forward, max(1, cores // self.count))
        others = [self._others.submit(work, worker) for worker in range(1, self.count)]
        try:
            done = [work(0), *(other.result() for other in others)]
        finally:
            wait(others)
            torch.set_num_threads(cores)
        if not torch.equal(before, torch.get_rng_state()):
            torch.set_rng_state(before)
            return None
        for gradients, _ in done:
            gradients.deliver()
        return [done[n % self.count][1][n // self.count] for n in range(len(batches))]

    def _work(self, batches: Sequence[Batch], forward: Forward[T], cores: int, own: int) -> tuple[Gradients, list[T]]:
        if torch.get_num_threads() != cores:  # asking first makes a new thread set itself up, which would undo this
            torch.set_num_threads(cores)
        gradients, results = Gradients(), []
        with gradients.collecting():
            for batch in batches[own :: self.count]:
                loss, result = forward(batch)
                results.append(result)
                self._backward(loss, gradients)
        return gradients, results

    def _backward(self, loss: Tensor, gradients: Gradients) -> None:
        left = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        for parameter, grad in zip(self.parameters, left, strict=True):
            if grad is not None:
                # A first one is copied, as autograd may give a view, or one tensor for two parameters.
                first = parameter not in gradients.sums
                gradients.add(parameter, torch.empty_like(parameter).copy_(grad) if first else grad)
