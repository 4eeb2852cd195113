"""A job brought to life on this rank: its weights, its optimizer state, and the one training step."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from treadle.job import Evaluation, Job
from treadle.models.parameters import specs
from treadle.objectives.tags import summarize_sets
from treadle.ops import device as devices
from treadle.ops.profiling import profile_range
from treadle.optim.ema import Ema
from treadle.parallel.layout import LocalStep, StepTotals, make_layout
from treadle.run.watch import Watch
from treadle.seeds import derive


@dataclass(frozen=True)
class StepResult:
    """What one step did, over all ranks."""

    sums: StepTotals
    grad_norm: float
    seconds: float = 0.0
    data_seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)
    """From the model."""
    watched: dict[str, Any] = field(default_factory=dict)

    @property
    def loss(self) -> float:
        return sum(self.sums.terms.values())

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """It takes over the job's model and optimizer, so a job serves one trainer."""

    def __init__(self, job: Job) -> None:
        self.job, self.optimizer, settings = job, job.optimizer, job.settings
        roles = specs(job.model)
        self.layout = make_layout(settings, job.model, job.objective)
        self.layout.place(job.weights)
        trained = self.layout.trained()
        self.optimizer.bind(trained, roles)
        self.optimizer.check_start()
        if settings.optim.offload:
            self.layout.narrow(list(trained.values()))
        self.ema = None if settings.ema is None else Ema(self.optimizer, settings.ema)
        self._reader = ThreadPoolExecutor(1) if devices.is_accelerator(self.layout.device) else None
        self._ahead: dict[int, Future[LocalStep]] = {}

    def backward(self, step: int) -> StepResult:
        """The first half of a step (from 0): it leaves the gradients with the optimizer, and changes nothing else."""
        started = time.perf_counter()
        with profile_range("data"):
            work = self._read(step)
        data_seconds = time.perf_counter() - started
        # Dropout is all that draws from the global generator. Seeding it here leaves no state to save.
        devices.seed(self.layout.device, derive(self.job.settings.seed, "dropout", step, self.layout.rank))
        self.optimizer.clear_gradients()
        sums = self.layout.gradients(work, self.optimizer)
        return StepResult(sums, self.optimizer.gradient_norm(), data_seconds=data_seconds)

    def step(self, step: int) -> StepResult:
        """A step that is not finite, or has no target, changes nothing."""
        started = time.perf_counter()
        done, figures, watched = self.backward(step), {}, {}
        if done.finite and any(done.sums.counts.values()):
            watch = Watch(self.job.settings.watch, step, self.optimizer)
            with profile_range("optimizer"), torch.no_grad():
                self.optimizer.clip_gradients(done.grad_norm)
                self.optimizer.update(step)
                figures = self.job.model.after_step(done.sums.statistics)
                if self.ema is not None:
                    self.ema.update()
            watched = watch.finish()
        devices.synchronize(self.layout.device)
        return StepResult(done.sums, done.grad_norm, time.perf_counter() - started, done.data_seconds, figures, watched)

    def evaluate(self, steps_done: int) -> dict[str, dict[str, Any]]:
        """Each evaluation's result by its name. The first is the run's."""
        results = {}
        for evaluation in self.job.evaluations:
            for name, weights in self._weights_to_score(evaluation):
                with weights:
                    results[name] = self._score(evaluation, steps_done)
        return results

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a checkpoint holds, sharing its memory: loading into these restores the run."""
        borrowed = self.job.model.borrowed()
        weights = {n: t.detach() for n, t in self.layout.tensors().items() if n not in borrowed}
        groups = {"model": weights | self.optimizer.masters, "optimizer": self.optimizer.state()}
        groups["ema"] = {} if self.ema is None else self.ema.weights
        return {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}

    def _read(self, step: int) -> LocalStep:
        """An accelerator's next step is read while it computes. On a CPU that would only take a core from it."""
        ready = self._ahead.pop(step, None)
        work = self.layout.read(self.job.stream, step) if ready is None else ready.result()
        if self._reader is not None and step + 1 < self.job.steps:
            self._ahead = {step + 1: self._reader.submit(self.layout.read, self.job.stream, step + 1)}
        return work

    def _weights_to_score(self, evaluation: Evaluation) -> Iterator[tuple[str, Any]]:
        wanted = self.job.settings.eval_weights if self.ema is not None else "live"
        if wanted != "ema":
            yield evaluation.name, nullcontext()
        if wanted != "live" and self.ema is not None:
            yield f"{evaluation.name}/ema", self.ema.applied()

    def _score(self, evaluation: Evaluation, steps_done: int) -> dict[str, Any]:
        adjust = evaluation.adjust or (lambda batch, _: batch)
        sums = {
            name: self.layout.measure(rows, lambda batch: adjust(batch, steps_done))
            for name, rows in evaluation.sets.items()
        }
        return summarize_sets(self.job.objective, sums, evaluation.tags)
