"""Recomputing and compiling a model's blocks. Only `forward` is replaced, so no parameter is renamed."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from treadle.ops.kernels import compiled
from treadle.parallel.microbatch import Microbatching
from treadle.parallel.recompute import recomputed


def wrap_blocks(
    blocks: Sequence[nn.Module], forwards: Sequence[Callable], micro: Microbatching, *, compile: bool, spread: bool
) -> None:
    """`forwards` are the blocks' own. With `spread`, their experts lie on several ranks."""
    count = round(micro.recomputed_share * len(blocks))
    for index, (block, forward) in enumerate(zip(blocks, forwards, strict=True)):
        # Evenly spaced, so that each stage of a pipeline saves as much memory.
        recomputes = index * count % len(blocks) < count
        if spread:
            # Trading tokens breaks the graph, and the compiler gives up on a checkpoint with a break inside.
            if compile:
                forward = compiled(forward, dynamic=False)
            if recomputes:
                forward = partial(recomputed, forward, micro.recompute == "keep-dispatch")
        else:
            # Inside the graph, the second run leaves out what no gradient needs, such as the last product.
            if recomputes:
                forward = partial(recomputed, forward, False)
            if compile:
                forward = compiled(forward)
        if compile or recomputes:
            block.forward = forward


def compile_blocks(blocks: Sequence[nn.Module]) -> None:
    for block in blocks:
        block.forward = compiled(block.forward)
