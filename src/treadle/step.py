"""One training step: read, count, forward, backward, clip, update.

Each `layout` call is where other ranks would take part. In a single process it has nothing to wait for.
"""

import gc
import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.data.prefetch import Prefetcher
from treadle.errors import notice
from treadle.job import Job
from treadle.objectives.totals import LocalStep, StepTotals, add, microbatch_loss
from treadle.ops import device as devices
from treadle.ops.kernels import CompileFailed
from treadle.ops.profiling import profile_range
from treadle.optim.loss_scale import LossScale
from treadle.optim.optimizer import Optimizer
from treadle.parallel.layout import MEMORY_ADVICE, Layout
from treadle.run.step_result import StepResult
from treadle.run.watch import Watch
from treadle.seeds import derive
from treadle.state import TrainingState


class Trainer(TrainingState):
    """Takes steps. They are numbered from 0."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.loss_scale = LossScale() if self.layout.kernels.dtype == torch.float16 else None
        self._has_stepped = False
        self._start_reading()

    def _start_reading(self) -> None:
        # On a CPU, reading ahead would only take a core from the step.
        self._reader = Prefetcher(self.read, self.job.steps, ahead=devices.is_accelerator(self.layout.device))

    def step(self, step: int) -> StepResult:
        """A step that is not finite, or has no target, changes nothing."""
        started = time.perf_counter()
        if self._has_stepped or self.layout.ranks > 1:
            result = self.backward(step)
        else:
            result = self._first_backward(step)
        self._has_stepped = True
        if result.finite and result.has_targets:
            result = self.update(step, result)
        if self.loss_scale is not None:
            self.loss_scale = self.loss_scale.after(result.overflowed)
        devices.synchronize(self.layout.device)
        return replace(result, seconds=time.perf_counter() - started)

    def _first_backward(self, step: int) -> StepResult:
        """With no other rank in the middle of a collective, a failed attempt can be made again in a plainer way."""
        while True:
            try:
                return self.backward(step)
            except CompileFailed as error:
                notice(f"Compiling the blocks failed ({error.cause}), so nothing is compiled.")
                self.layout.stop_compiling()
            except devices.OutOfMemory:
                change = self.layout.use_less_memory()
                if change is None:
                    raise
                notice(f"The first step ran out of memory. Trying again with {change}.")
            gc.collect()  # the failed attempt's activations
            self._start_reading()

    def read(self, step: int) -> LocalStep:
        """This rank's rows, cut into microbatches, and how many targets they hold."""
        batches = self.layout.microbatches(self.job.stream, step)
        counts: dict[str, float] = {}
        for batch in batches:
            add(counts, self.job.objective.counts(batch))
        return LocalStep(batches, counts)

    def backward(self, step: int) -> StepResult:
        """Leaves the gradient of the whole step's loss with the optimizer, and changes nothing else."""
        started = time.perf_counter()
        with profile_range("data"):
            local = self._reader.get(step)
        data_seconds = time.perf_counter() - started

        # Each term is divided by its count over the whole step. So it does not matter how the step is cut.
        counts = self.layout.sum_counts(local.counts)
        loss_scale = 1.0 if self.loss_scale is None else self.loss_scale.value
        scales = {name: loss_scale / count if count else 0.0 for name, count in counts.items()}

        # Dropout is all that draws from the global generator. Seeding it here leaves no state to save.
        devices.seed(self.layout.device, derive(self.job.settings.seed, "dropout", step, self.layout.rank))
        self.optimizer.clear_gradients()
        self.layout.set_training(True)
        with self.layout.computing():
            sums = accumulate_gradients(self.layout, self.optimizer, local.batches, scales)

        self.layout.sum_gradients(self.optimizer)
        sums = self.layout.sum_over_ranks(sums | {"tokens": local.tokens})
        totals = StepTotals.of(sums, counts)
        if self.loss_scale is None:
            return StepResult(totals, self.optimizer.gradient_norm(), data_seconds=data_seconds)
        return replace(self._unscaled(totals, self.loss_scale), data_seconds=data_seconds)

    def _unscaled(self, totals: StepTotals, scale: LossScale) -> StepResult:
        """Divide the loss scale out of the terms and the gradients. All ranks see one norm, and so one overflow."""
        self.optimizer.scale_gradients(1 / scale.value)
        terms = {name: term / scale.value for name, term in totals.terms.items()}
        result = StepResult(replace(totals, terms=terms), self.optimizer.gradient_norm(), loss_scale=scale.value)
        overflowed = math.isfinite(result.loss) and not result.finite and scale.can_shrink
        return replace(result, overflowed=overflowed)

    def update(self, step: int, result: StepResult) -> StepResult:
        watch = Watch(self.job.settings.watch, step, self.optimizer)
        with profile_range("optimizer"), torch.no_grad(), devices.explaining_memory(MEMORY_ADVICE):
            self.optimizer.clip_gradients(result.grad_norm)
            self.optimizer.update(step)
            figures = self.job.model.after_step(result.sums.statistics)
            if self.ema is not None:
                self.ema.update()
        return replace(result, figures=figures, watched=watch.finish())


def accumulate_gradients(
    layout: Layout, optimizer: Optimizer, batches: list[Batch], scales: dict[str, float]
) -> dict[str, Any]:
    """Forward and backward over this rank's microbatches. Returns the sums of their terms and statistics."""
    if layout.pipelined:
        return layout.run_pipeline(batches, scales, optimizer)
    sums = layout.run_on_workers(batches, partial(forward, layout, scales))
    if sums is not None:
        return sums

    sums = {}
    with layout.accumulating():
        for number, batch in enumerate(batches, 1):
            loss, batch_sums = forward(layout, scales, batch)
            with layout.overlapping_all_reduce(last=number == len(batches)):
                loss.backward()
            optimizer.collect()
            add(sums, batch_sums)
    return sums


def forward(layout: Layout, scales: dict[str, float], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """A microbatch's part of the step's loss, and of its sums."""
    with layout.autocast():
        terms, statistics = layout.model_with_loss(batch.to(layout.device))
    return microbatch_loss(terms, scales, statistics)
