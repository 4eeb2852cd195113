"""Running a block again in the backward pass, instead of keeping its activations."""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_tape: ContextVar[Callable[[Callable[[], Any]], Any] | None] = ContextVar("tape", default=None)


def kept(exchange: Callable[[], T]) -> T:
    """Under keep-dispatch, a block's second run gets what its first run received, and talks to no other rank."""
    tape = _tape.get()
    return exchange() if tape is None else tape(exchange)


def recomputed(forward: Callable, keep_dispatch: bool, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    from torch.utils.checkpoint import checkpoint

    if not keep_dispatch:
        return checkpoint(lambda *inputs: forward(*inputs, **keywords), *arguments, use_reentrant=False)
    received: deque[Any] = deque()

    def record(exchange: Callable[[], Any]) -> Any:
        received.append(exchange())
        return received[-1]

    tapes = iter([record, lambda _: received.popleft()])

    def run(*inputs: Any) -> Any:
        before = _tape.set(next(tapes))
        try:
            return forward(*inputs, **keywords)
        finally:
            _tape.reset(before)

    return checkpoint(run, *arguments, use_reentrant=False)
