"""Running a step's or an evaluation's passes again in a plainer way, when they do not compile or do not fit."""

import gc
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from treadle.errors import notice
from treadle.ops.device import OutOfMemory
from treadle.ops.kernels import CompileFailed
from treadle.parallel.layout import Layout
from treadle.parallel.microbatch import equal_rows

T = TypeVar("T")


def retried(attempt: Callable[[], T], layout: Layout, on_fallback: Callable[[], None], first_step: bool) -> T:
    """`attempt` must change nothing that lasts. `on_fallback` is called once the kernels or the microbatch changed.

    Any pass may fail to compile, as each new shape or mode is a new graph. Only a first step may take less memory.
    """
    if layout.ranks > 1:  # the others may be in the middle of a collective
        return attempt()
    while True:
        try:
            return attempt()
        except CompileFailed as error:
            if not layout.execution.kernels.compile:  # the user's own code compiles something
                raise
            notice(f"Compiling the blocks failed ({error.cause}), so nothing is compiled.")
            layout.execution.kernels = layout.execution.kernels.without_compiler()
        except OutOfMemory:
            change = _use_less_memory(layout) if first_step else None
            if change is None:
                raise
            notice(f"The first step ran out of memory. Trying again with {change}.")
        gc.collect()  # the failed attempt's activations
        on_fallback()


def _use_less_memory(layout: Layout) -> str | None:
    """Halve the microbatch, or else recompute every block. Says which; None if the settings allow neither."""
    settings = layout.settings
    if settings.micro_rows is not None:
        return None
    groups = math.ceil(min(layout.micro.rows, settings.batch_rows) / layout.grid.group)
    if groups > 1:
        rows = equal_rows(layout.model, settings, math.ceil(groups / 2) * layout.grid.group)
        layout.micro = replace(layout.micro, rows=rows)
        return f"--micro-rows {rows}"
    left_open = settings.recompute is None and settings.recompute_blocks is None
    if left_open and layout.micro.recomputed_share < 1 and layout.model.blocks():
        layout.micro = replace(layout.micro, recompute="all", kept_share=0.0)
        layout.execution.wrap_blocks(layout.micro)
        return "--recompute all"
    return None
