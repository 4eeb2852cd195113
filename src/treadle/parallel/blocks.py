"""Recomputing and compiling a model's blocks. Only `forward` is replaced, so no parameter is renamed."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from treadle.ops.kernels import compiled
from treadle.parallel.microbatch import Microbatching
from treadle.parallel.recompute import recomputed


def wrap_blocks(
    blocks: Sequence[nn.Module],
    forwards: Sequence[Callable],
    micro: Microbatching,
    *,
    compile: bool,
    spread: bool,
    shapes_vary: bool,
) -> None:
    """`forwards` are the blocks' own. With `spread`, their experts lie on several ranks."""
    count = round(micro.recomputed_share * len(blocks))
    keep_dispatch = spread and micro.recompute == "keep-dispatch"
    # A second run must meet the graph of the first, and not one for any shape that has been compiled since.
    # Shapes that vary would each take a graph, though. They never run in a pipeline, so no other comes in between.
    dynamic = False if count and not shapes_vary else None
    for index, (block, forward) in enumerate(zip(blocks, forwards, strict=True)):
        if compile:
            block.forward = forward = compiled(forward, dynamic=dynamic)
        # Evenly spaced, so that each stage of a pipeline saves as much memory.
        if index * count % len(blocks) < count:
            # Outside the graph: the compiler gives up on a checkpoint that holds a graph break, as trading tokens is.
            block.forward = partial(recomputed, forward, keep_dispatch)


def compile_blocks(blocks: Sequence[nn.Module]) -> None:
    for block in blocks:
        block.forward = compiled(block.forward)
