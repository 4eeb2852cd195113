"""Activation checkpointing: running a block again in the backward pass, instead of keeping its activations."""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")


@dataclass
class _Exchanges:
    """What a block's first run received from other ranks, in order."""

    received: deque[Any] = field(default_factory=deque)
    replaying: bool = False


_exchanges: ContextVar[_Exchanges | None] = ContextVar("exchanges", default=None)


def exchange_once(exchange: Callable[[], T]) -> T:
    """Under keep-dispatch, a block's second run gets what its first run received, and talks to no other rank."""
    exchanges = _exchanges.get()
    if exchanges is None:
        return exchange()
    if exchanges.replaying:
        return exchanges.received.popleft()
    result = exchange()
    exchanges.received.append(result)
    return result


def recomputed(forward: Callable, keep_dispatch: bool, *arguments: Any, **keywords: Any) -> Any:
    """Calls `forward`, and stores only its inputs for the backward pass."""
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    run = partial(forward, **keywords)
    if keep_dispatch:
        run = partial(_run_with_exchanges, run, _Exchanges())
    return checkpoint(run, *arguments, use_reentrant=False)


def _run_with_exchanges(forward: Callable, exchanges: _Exchanges, *arguments: Any) -> Any:
    before = _exchanges.set(exchanges)
    try:
        return forward(*arguments)
    finally:
        _exchanges.reset(before)
        exchanges.replaying = True
