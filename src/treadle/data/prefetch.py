"""Reading the next step's data while this step computes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    def __init__(self, read: Callable[[int], T], steps: int, ahead: bool) -> None:
        """With `ahead`, `read` runs in a thread. So it may use no collective, and never touch the model."""
        self._read = read
        self._steps = steps
        self._thread = ThreadPoolExecutor(1) if ahead else None
        self._pending: dict[int, Future[T]] = {}

    def get(self, step: int) -> T:
        pending = self._pending.pop(step, None)
        data = self._read(step) if pending is None else pending.result()
        if self._thread is not None and step + 1 < self._steps:
            self._pending = {step + 1: self._thread.submit(self._read, step + 1)}
        return data
