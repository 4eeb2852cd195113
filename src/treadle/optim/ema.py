"""An exponential moving average of the trained weights. Buffers, such as a router's bias, stay the live ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from treadle.collectives import local
from treadle.optim.optimizer import Optimizer


class Ema:
    def __init__(self, optimizer: Optimizer, decay: float) -> None:
        self.optimizer = optimizer
        self.decay = decay
        self.weights = {name: master.clone() for name, master in optimizer.masters.items()}

    def update(self) -> None:
        """average = decay * average + (1 - decay) * live"""
        averages = [local(average) for average in self.weights.values()]
        live = [local(master) for master in self.optimizer.masters.values()]
        torch._foreach_lerp_(averages, live, 1 - self.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this block the model has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        # One tensor at a time, so that no third copy of the model is needed.
        for name, average in self.weights.items():
            live = local(self.optimizer.masters[name])
            before = live.clone()
            live.copy_(local(average))
            local(average).copy_(before)
        self.optimizer.publish()
