"""Turns steps and evaluations into progress, metrics and lines on the screen. Only rank 0 writes."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import Any

import torch

from treadle import collectives
from treadle.errors import notice
from treadle.job import Job
from treadle.objectives.tags import as_metrics
from treadle.ops import device as devices
from treadle.run.console import Console, in_words
from treadle.run.loggers import MetricLoggers
from treadle.run.metrics import MetricsFile
from treadle.run.progress import Progress
from treadle.run.step_result import StepResult


class Monitor:
    def __init__(self, job: Job, device: torch.device, run: Path, progress: Progress, resumed: bool) -> None:
        self.job, self.device, self.run, self.progress, self.resumed = job, device, run, progress, resumed
        self.writes = collectives.rank() == 0
        peak = job.settings.peak_flops or devices.peak_flops(devices.describe(device))
        self.peak = peak and peak * collectives.ranks()

    def __enter__(self) -> Monitor:
        job, step = self.job, self.progress.step
        rows = job.stream.size(0)
        notice(
            f"{job.model.parameter_count():,} parameters; {job.steps:,} steps of {rows:,} rows, "
            f"{rows * job.seq_len:,} tokens each; on {collectives.ranks()} x {devices.describe(self.device)}."
        )
        if self.writes:
            self.file = MetricsFile(self.run, step if self.resumed else None)
            self.mirrors = MetricLoggers(job, self.run, step + self.resumed)
            self.console = Console(job.steps, step)
        self._last_step_ended = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        for sink in (self.console, self.mirrors, self.file) if self.writes else ():
            sink.close()

    def step(self, done: StepResult) -> None:
        """After `progress.step` has moved on."""
        job, progress, step = self.job, self.progress, self.progress.step
        described = job.stream.describe(step - 1)
        flops = job.model.flops(job.seq_len, described.get("loops"))
        progress.note_step(done.sums.tokens, 3 * flops.nominal * done.sums.tokens, done.seconds)
        now, before = time.perf_counter(), self._last_step_ended
        self._last_step_ended = now
        news = job.stream.announcement(step - 1)
        if not done.finite:
            news = "It is not finite, and was skipped."
        if news:
            notice(f"Step {step}: {news}")
        if not self.writes:
            return
        every, rate = job.settings.log_every, done.sums.tokens / done.seconds
        logged = bool(news or step == job.steps or (every and (step == 1 or step % every == 0)))
        typical = statistics.median(progress.recent_rates[-20:]) or 1.0
        self.console.step(step, done.loss, typical, done.sums.tokens / typical, logged)
        if not (logged or done.watched):
            return
        metrics = {"step": step, "loss": done.loss, **job.optimizer.describe(step - 1), "grad_norm": done.grad_norm}
        metrics |= {"tokens": progress.tokens, "tokens_per_s": rate, "flops": progress.flops}
        metrics |= {"rows_per_s": job.stream.size(step - 1) / done.seconds, "train_seconds": progress.train_seconds}
        metrics |= {"step_seconds": done.seconds, "data_seconds": done.data_seconds}
        metrics |= {"hook_seconds": max(0.0, now - before - done.seconds), "time": time.time()}
        metrics |= {"peak_memory_mb": devices.peak_memory_mb(self.device)}
        if self.peak:
            share, recent = 3 * flops.nominal / self.peak, progress.recent_rates
            metrics |= {"mfu": rate * share, "mfu_attended": rate * 3 * flops.attended / self.peak}
            metrics |= {"mfu_mean": statistics.fmean(recent) * share, "mfu_median": statistics.median(recent) * share}
        terms = done.sums.terms if len(done.sums.terms) > 1 else {}
        self._write(
            metrics | terms | described | done.figures | done.watched | ({} if done.finite else {"skipped": True})
        )

    def evaluation(self, results: dict[str, dict[str, Any]]) -> None:
        metrics = {"step": self.progress.step}
        for name, result in results.items():
            notice(f"step {self.progress.step}  {name}: {in_words(result)}")
            metrics |= as_metrics(name, result)
        if self.writes:
            self._write(metrics)

    def _write(self, metrics: dict[str, Any]) -> None:
        self.file.write(metrics)
        self.mirrors.write(metrics)
