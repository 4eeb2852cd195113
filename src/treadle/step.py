"""One training step: read, prepare, count, forward, backward, clip, update.

Other ranks take part only in the calls to `layout`. In a single process those have nothing to wait for.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.data.prefetch import Prefetcher
from treadle.job import Job, Prepared
from treadle.objectives.totals import StepTotals, add, microbatch_loss, real_tokens
from treadle.ops import device as devices
from treadle.ops.profiling import profile_range
from treadle.optim.loss_scale import LossScale
from treadle.optim.optimizer import Optimizer
from treadle.parallel.activations import activation_figures
from treadle.parallel.layout import Layout
from treadle.parallel.retrying import retried
from treadle.run.progress import Progress
from treadle.run.step_result import StepResult
from treadle.run.watch import Watch, watched_targets
from treadle.seeds import derive
from treadle.state import TrainingState

STEPS_AHEAD = 3
"""Rows in a bucket are requested this many steps before they are needed."""


class Trainer(TrainingState):
    """Takes training steps. Here they are numbered from 0, and in metrics and messages from 1."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.loss_scale = LossScale(self.layout.execution.kernels.dtype)
        self.on_fallback: Callable[[], None] = lambda: None
        """Called when the kernels or the microbatch have had to change."""
        self._has_stepped = False
        self._prepared = Prepared([])
        """The batches of the latest step, which a job with several updates a step trains on again."""
        self._start_reading()

    def step(self, step: int, reason_to_skip: Callable[[StepResult], str | None] | None = None) -> StepResult:
        """Compute the gradients and update the weights.

        A step changes nothing if it is not finite, if it has no targets, or if `reason_to_skip` returns a reason.
        """
        started = time.perf_counter()
        # If the passes do not compile or do not fit in memory, `retried` runs them again in a plainer way.
        result = retried(partial(self.backward, step), self.layout, self._fell_back, first_step=not self._has_stepped)
        self._has_stepped = True
        if reason_to_skip is not None:
            result = replace(result, skipped_because=reason_to_skip(result))
        if result.finite and result.has_targets and not result.skipped_because:
            if self.job.updates_per_step == 1:
                result = self.update(step, result)
            else:
                result = self.update_repeatedly(step, result)
        self.loss_scale.update(result.overflowed)
        devices.synchronize(self.layout.device)
        return replace(result, seconds=time.perf_counter() - started)

    def backward(self, step: int) -> StepResult:
        """Read and prepare the step's batches, and leave their gradient with the optimizer. No weight changes."""
        started = time.perf_counter()
        with profile_range("data"):
            batches = self._reader.get(step)
        data_seconds = time.perf_counter() - started
        self._prepared = self.prepare(step, batches)
        watched = {}
        if "activations" in watched_targets(self.job.settings.watch, step):
            watched = activation_figures(self.layout, self._prepared.batches)
        result = self.gradients(step, self._prepared)
        return replace(result, data_seconds=data_seconds, watched=watched)

    def read(self, step: int) -> list[Batch]:
        """This rank's part of the global batch, cut into microbatches."""
        if self.job.stream.is_remote:
            self._request_rows(step)
        return self.layout.microbatches(self.job.stream, step)

    def prepare(self, step: int, batches: list[Batch]) -> Prepared:
        """What the job makes of its rows with the current weights, such as completions for prompts."""
        if self.job.prepare is None:
            return Prepared(batches)
        return self.job.prepare.step(self.layout, step, batches)

    def gradients(self, step: int, prepared: Prepared) -> StepResult:
        """The forward and backward passes, with the gradients summed over microbatches and ranks."""
        batches = prepared.batches

        # Each loss term is a sum that is divided by its count over the whole step. So the result does not depend on
        # how the step is cut into microbatches and ranks.
        counts: dict[str, float] = {}
        for batch in batches:
            add(counts, self.job.objective.counts(batch))
        counts = self.layout.sum_counts(counts)
        loss_scale = self.loss_scale.value  # 1, except in fp16
        scales = {name: loss_scale / count if count else 0.0 for name, count in counts.items()}

        # Only dropout draws from the global generator. Seeding it for each step leaves no state to save.
        seed = derive(self.job.settings.seed, "dropout", step, self.layout.rank)
        self.optimizer.clear_gradients()
        self.layout.set_training(True)
        with devices.seeded(self.layout.device, seed), self.layout.execution.passes():
            sums = accumulate_gradients(self.layout, self.optimizer, batches, scales)

        self.layout.sum_gradients(self.optimizer)
        self.loss_scale.unscale_gradients(self.optimizer)
        sums = self.layout.sum_over_ranks(sums | {"tokens": real_tokens(batches)})
        totals = StepTotals.of(sums, counts, loss_scale)
        figures = {**prepared.figures, **self.job.objective.describe(totals.reported)}
        return StepResult(totals, self.optimizer.gradient_norm(), figures=figures, loss_scale=loss_scale)

    def update(self, step: int, result: StepResult) -> StepResult:
        """Clip the gradients, and update the weights and their moving average."""
        watch = Watch(self.job.settings.watch, step, self.optimizer)
        execution = self.layout.execution
        with profile_range("optimizer"), torch.no_grad(), execution.explaining_memory(), execution.kernels.active():
            self.optimizer.clip_gradients(result.grad_norm)
            self.optimizer.update(step)
            figures = self.job.model.after_step(result.sums.statistics)
            if self.ema is not None:
                self.ema.update()
        return replace(result, figures=result.figures | figures, watched=result.watched | watch.finish())

    def update_repeatedly(self, step: int, result: StepResult) -> StepResult:
        """Several updates from the same batches, as in PPO. If one is not finite, those before it are undone."""
        restore = self.snapshot()
        result = self.update(step, result)
        for _ in range(self.job.updates_per_step - 1):
            again = self.gradients(step, self._prepared)
            result = replace(again, data_seconds=result.data_seconds, watched=result.watched)
            if not result.finite:
                restore()
                break
            result = self.update(step, result)
        return result

    def evaluate(self, steps_done: int) -> dict[str, dict[str, Any]]:
        return retried(partial(super().evaluate, steps_done), self.layout, self._fell_back, first_step=False)

    def resume_from(self, progress: Progress) -> None:
        """Call it once a checkpoint has been loaded into the tensors of `state`."""
        self.optimizer.updates = progress.updates
        self.optimizer.publish()
        self.loss_scale.restore(progress.loss_scale)

    def _start_reading(self) -> None:
        # On a CPU, reading ahead would only take a core from the step.
        self._reader = Prefetcher(self.read, self.job.steps, ahead=devices.is_accelerator(self.layout.device))

    def _request_rows(self, step: int) -> None:
        """Ask the bucket for the rows of this step and the next few, so that they are here when they are needed."""
        stream = self.job.stream
        last_step = self.job.settings.stop_after or self.job.steps
        for coming in range(step, min(step + 1 + STEPS_AHEAD, last_step, self.job.steps)):
            start, stop = self.layout.grid.rows(stream.size(coming), self.layout.rank)
            stream.prefetch(coming, start, stop)

    def _fell_back(self) -> None:
        self._start_reading()  # what was read ahead has been cut into microbatches of the old size
        self.on_fallback()


def accumulate_gradients(
    layout: Layout, optimizer: Optimizer, batches: list[Batch], scales: dict[str, float]
) -> dict[str, Any]:
    """Forward and backward over this rank's microbatches. Returns the sums of their terms and statistics."""
    if layout.pipelined:
        return layout.run_pipeline(batches, scales, optimizer)
    # On a CPU, several threads may each take some microbatches. This gives None where they do not.
    sums = layout.run_on_workers(batches, partial(forward, layout, scales))
    if sums is not None:
        return sums

    sums = {}
    for number, batch in enumerate(batches, 1):
        loss, batch_sums = forward(layout, scales, batch)
        with layout.overlapping_all_reduce(last=number == len(batches)):
            loss.backward()
        optimizer.collect()
        add(sums, batch_sums)
    return sums


def forward(layout: Layout, scales: dict[str, float], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns a microbatch's share of the step's loss, and its sums for the metrics."""
    with layout.execution.autocast():
        terms, statistics = layout.model_with_loss(batch.to(layout.device))
    return microbatch_loss(terms, scales, statistics)
