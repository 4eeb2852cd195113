"""Getting glibc's allocator to reuse the memory of tensors."""

import ctypes
import functools
import math
import platform

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64
SMALL_BYTES = 2**18
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4  # glibc's numbers for mallopt


@functools.cache
def keep_freed_memory() -> None:
    """glibc gives each large freed tensor back to the system, and faulting it in again costs a third of a step."""
    # A thread other than the first has heaps of 64 MB, and drops an empty one unless the pad is as large.
    _set_allocator({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**26})


def return_freed_memory() -> None:
    """For sharding: layers that are gathered and dropped leave holes in the heap that outweigh what it saves."""
    _set_allocator({_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**20})


def _set_allocator(options: dict[int, int]) -> None:
    for option, value in options.items() if platform.libc_ver()[0] == "glibc" else ():
        ctypes.CDLL(None).mallopt(option, value)


def fresh(*shape: int, like: Tensor) -> Tensor:
    """An empty tensor that can take the place of the last one of its size.

    PyTorch asks for aligned memory, which glibc never finds in a hole of just that size. So each temporary of a forward
    pass would leave a hole behind. This asks for a little more, and aligns it afterwards.
    """
    if not like.is_cpu or type(like) is not Tensor or (count := math.prod(shape)) * like.itemsize < SMALL_BYTES:
        return like.new_empty(shape)
    memory = np.empty(count * like.itemsize + 2 * ALIGNMENT, np.uint8)
    flat = torch.frombuffer(memory, dtype=like.dtype, count=count, offset=-memory.ctypes.data % ALIGNMENT)
    # Not a view, which autograd would treat apart.
    return like.new_empty(0).set_(flat.untyped_storage(), 0, shape, flat.view(shape).stride())
