"""The switch between the fast paths and their slow twins."""

from collections.abc import Iterator
from contextlib import contextmanager

_slow = _direct = False


def slow() -> bool:
    return _slow


@contextmanager
def slow_twins() -> Iterator[None]:
    """Within this block every operator is its plain definition."""
    global _slow
    before, _slow = _slow, True
    try:
        yield
    finally:
        _slow = before


def direct() -> bool:
    return _direct and not _slow


@contextmanager
def direct_gradients() -> Iterator[None]:
    """Within this block an operator may add a weight's gradient straight into `.grad`, saving a tensor and a pass.

    Hooks on the weight then do not fire, so sharding and pipelines, which rely on them, stay outside it.
    """
    global _direct
    before, _direct = _direct, True
    try:
        yield
    finally:
        _direct = before
