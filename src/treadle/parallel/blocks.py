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
    expert_parallel: bool,
    shapes_vary: bool,
) -> None:
    """Compile the blocks, and recompute as many as `micro` says. `forwards` are their original methods."""
    count = round(micro.recomputed_share * len(blocks))
    keep_dispatch = expert_parallel and micro.recompute == "keep-dispatch"
    # A recomputed block must run the same graph twice. In a pipeline, a graph for dynamic shapes could be compiled in
    # between and take its place, so shapes are fixed. Jobs whose shapes vary need dynamic ones, but have no pipeline.
    dynamic = False if count and not shapes_vary else None
    for index, (block, forward) in enumerate(zip(blocks, forwards, strict=True)):
        if compile:
            block.forward = forward = compiled(forward, dynamic=dynamic)
        # Evenly spaced, so that each stage of a pipeline saves as much memory.
        is_recomputed = (index * count) % len(blocks) < count
        if is_recomputed:
            # Outside the graph: the compiler gives up on a checkpoint with a graph break, such as an all-to-all.
            block.forward = partial(recomputed, forward, keep_dispatch)


def compile_blocks(blocks: Sequence[nn.Module]) -> None:
    for block in blocks:
        block.forward = compiled(block.forward)
