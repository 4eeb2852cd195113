"""Making a run's first step again in a plainer way, when it runs out of memory or does not compile."""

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


def retried(attempt: Callable[[], T], layout: Layout, forget_batches: Callable[[], None]) -> T:
    """`attempt` must change nothing that lasts. `forget_batches` drops what was read ahead, and cut the old way."""
    if layout.ranks > 1:  # the others may be in the middle of a collective
        return attempt()
    while True:
        try:
            return attempt()
        except CompileFailed as error:
            notice(f"Compiling the blocks failed ({error.cause}), so nothing is compiled.")
            layout.execution.kernels = layout.execution.kernels.without_compiler()
        except OutOfMemory:
            change = _use_less_memory(layout)
            if change is None:
                raise
            notice(f"The first step ran out of memory. Trying again with {change}.")
        gc.collect()  # the failed attempt's activations
        forget_batches()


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
