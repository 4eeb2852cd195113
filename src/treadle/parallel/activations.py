"""Outliers in the residual stream, for --watch.targets activations."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from treadle import collectives
from treadle.batch import Batch
from treadle.parallel.layout import Layout


def activation_figures(layout: Layout, batches: list[Batch]) -> dict[str, float]:
    """The largest magnitude and the root mean square of what each block returns, over a step's real tokens.

    It takes a forward pass of its own, so the step's passes stay as they are. Every rank calls it.
    """
    readings: list[tuple[int, float, float, int]] = []  # block, largest magnitude, sum of squares, count

    def read(batch: Batch, number: int, block: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.shape[:2] == batch.real.shape:  # a model may have rearranged its rows
            hidden = hidden[batch.real]
        if batch.real.any():
            values = hidden.float()
            readings.append((number, float(values.abs().max()), float(values.square().sum()), values.numel()))

    def run(batch: Batch) -> None:
        with ExitStack() as hooks:
            for number, block in enumerate(layout.model.blocks()):
                hooks.enter_context(block.register_forward_hook(partial(read, batch, number)))
            if layout.pipelined:
                layout.measure_batch(batch)
            else:
                layout.model(replace(batch, begin_alike=False))  # a shared prefix would be counted only once

    layout.apply(run, batches, evaluating=True)
    by_block: dict[int, list[tuple[float, float, int]]] = {}
    for of_rank in collectives.gather(readings):
        for number, largest, squares, count in of_rank:
            by_block.setdefault(number, []).append((largest, squares, count))
    figures = {}
    for number, of_block in sorted(by_block.items()):
        magnitudes, sums, counts = zip(*of_block, strict=True)
        figures[f"activations/max/{number}"] = max(magnitudes)
        figures[f"activations/rms/{number}"] = math.sqrt(sum(sums) / sum(counts))
    if by_block:
        figures["activations/max"] = max(figures[f"activations/max/{number}"] for number in by_block)
    return figures
