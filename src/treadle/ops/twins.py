"""The switch between the fast paths and their slow twins."""

from collections.abc import Iterator
from contextlib import contextmanager

_slow = False


def slow() -> bool:
    return _slow


@contextmanager
def slow_twins() -> Iterator[None]:
    """Within this block every operator is its plain definition."""
    global _slow
    before = _slow
    _slow = True
    try:
        yield
    finally:
        _slow = before
