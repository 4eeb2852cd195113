"""Getting glibc's allocator to reuse the memory of tensors."""

import math

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64
SMALL_BYTES = 2**18


def is_plain(x: Tensor) -> bool:
    """Its values lie in a CPU's memory. Those of a subclass, such as a fake or a sharded tensor, need not."""
    return x.is_cpu and type(x) in (Tensor, torch.nn.Parameter)


def fresh(*shape: int, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Like `like.new_empty(shape)`, but able to reuse the memory of a freed tensor of the same size.

    PyTorch asks for aligned memory, which glibc never finds in a hole of just that size. So each temporary of a forward
    pass would leave a hole behind. This asks for a little more, and aligns it afterwards.
    """
    dtype = dtype or like.dtype
    if not is_plain(like):
        return like.new_empty(shape, dtype=dtype)
    count = math.prod(shape)
    nbytes = count * dtype.itemsize
    if nbytes < SMALL_BYTES:
        return like.new_empty(shape, dtype=dtype)
    memory = np.empty(nbytes + 2 * ALIGNMENT, np.uint8)
    to_next_aligned = -memory.ctypes.data % ALIGNMENT
    flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=to_next_aligned)
    # Not a view, which autograd would treat differently.
    return flat.new_empty(0).set_(flat.untyped_storage(), 0, shape, flat.view(shape).stride())
