"""Getting glibc's allocator to keep freed memory. That concerns the whole process, so it lasts only for a run."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's numbers for the options of mallopt.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

_USUAL = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26, _TOP_PAD: 2**17}
"""glibc's defaults, with its two thresholds where it moves them itself in a program that frees large blocks."""

_allowed = False
_changed = False


@contextmanager
def tuning_allowed() -> Iterator[None]:
    """Outside this block, the functions below do nothing. At its end the allocator is as usual again."""
    global _allowed, _changed
    before = _allowed
    _allowed = True
    try:
        yield
    finally:
        if _changed and not before:
            _set(_USUAL)
            trim()
            _changed = False
        _allowed = before


def keep_freed_memory() -> None:
    """glibc gives each large freed tensor back to the system, and faulting it in again costs a third of a step."""
    if not _changed:
        # A thread other than the first has heaps of 64 MB, and drops an empty one unless the pad is as large.
        _set({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**26})


def return_freed_memory() -> None:
    """Layers that are gathered or dequantized, and then dropped, leave holes in the heap that outweigh the saving."""
    _set({_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**20})


def trim() -> None:
    """Give back what has been kept so far, before work whose blocks would not fit into its holes."""
    if _changed:
        ctypes.CDLL(None).malloc_trim(0)


def _set(options: dict[int, int]) -> None:
    global _changed
    if not _allowed or sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return
    _changed = True
    for option, value in options.items():
        ctypes.CDLL(None).mallopt(option, value)
