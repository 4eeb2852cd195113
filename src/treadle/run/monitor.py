"""Turns steps and evaluations into progress, metrics and lines on the screen. Only rank 0 writes."""

import statistics
import time
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch

from treadle import collectives
from treadle.errors import exit_status, notice
from treadle.job import Job
from treadle.models.base import Flops
from treadle.objectives.tags import as_metrics
from treadle.ops import device as devices
from treadle.run.announcing import first_lines
from treadle.run.console import in_words
from treadle.run.loggers import MetricLoggers
from treadle.run.metrics import MetricsFile
from treadle.run.progress import Progress
from treadle.run.progress_bar import ProgressBar
from treadle.run.step_result import StepResult
from treadle.settings.fork import Fork

SMOOTHED_STEPS = 20
"""The speed on the screen is the median of this many steps."""


class Monitor:
    def __init__(self, job: Job, device: torch.device, run: Path, progress: Progress, resumed: bool) -> None:
        self.job = job
        self.device = device
        self.run = run
        self.progress = progress
        self.resumed = resumed
        fork = Fork.of(job.settings)
        self.first_step = 1 if fork is None else fork.step + 1
        self.writes = collectives.rank() == 0
        self.peak_flops = job.settings.peak_flops or devices.peak_flops(devices.describe(device))

    def __enter__(self) -> Self:
        job, step = self.job, self.progress.step
        notice(first_lines(job, self.device, step), "progress")
        if self.writes:
            self.file = MetricsFile(self.run, step if self.resumed else None)
            self.loggers = MetricLoggers(job, self.run, step + 1 if self.resumed else step)
            self.bar = ProgressBar(job.steps, step)
        self._last_step_ended = time.perf_counter()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.writes:
            self.bar.close()
            self.file.close()
            self.loggers.close(exit_status(error))

    def step(self, result: StepResult) -> None:
        """Count the step and report it. Call it after `progress.step` has moved on."""
        job, step, tokens = self.job, self.progress.step, result.sums.tokens
        described = job.stream.describe(step - 1)
        flops = job.model.flops(job.seq_len, described.get("loops"))
        self.progress.note_step(tokens, 3 * flops.nominal * tokens, result.seconds)  # backward costs two forwards
        now = time.perf_counter()
        since_last_step = now - self._last_step_ended
        self._last_step_ended = now

        news = self._news(result)
        for line in news:
            notice(line)
        if not self.writes:
            return
        logged = bool(news) or self._line_due(step)
        rate = statistics.median(self.progress.recent_rates[-SMOOTHED_STEPS:]) or 1.0
        self.bar.step(step, _headline(result), rate, tokens / rate, logged)
        if logged or result.watched:
            metrics = self._metrics(result, flops, since_last_step)
            self._write(metrics | described | result.figures | result.watched)

    def _news(self, result: StepResult) -> list[str]:
        """What is unusual about the step: a change in its data, and why it was skipped."""
        step = self.progress.step
        news = []
        announcement = self.job.stream.announcement(step - 1)
        if announcement:
            news.append(f"Step {step}: {announcement}")
        if result.skipped_because:
            news.append(f"Step {step} was skipped, as {result.skipped_because}.")
        elif result.overflowed:
            news.append(f"Step {step} was skipped, as its gradients overflowed fp16. The loss scale is halved.")
        elif not result.finite:
            news.append(f"Step {step} was skipped, as it is not finite.")
        return news

    def _line_due(self, step: int) -> bool:
        every = self.job.settings.log_every
        if step == self.job.steps:
            return True
        return every > 0 and (step == self.first_step or step % every == 0)

    def _metrics(self, result: StepResult, flops: Flops, since_last_step: float) -> dict[str, Any]:
        progress, step = self.progress, self.progress.step
        rate = result.sums.tokens / result.seconds
        metrics = {
            "step": step,
            "loss": result.loss,
            **self.job.optimizer.describe(step - 1),
            "grad_norm": result.grad_norm,
            "tokens": progress.tokens,
            "tokens_per_s": rate,
            "flops": progress.flops,
            "rows_per_s": self.job.stream.size(step - 1) / result.seconds,
            "train_seconds": progress.train_seconds,
            "step_seconds": result.seconds,
            "data_seconds": result.data_seconds,
            "hook_seconds": max(0.0, since_last_step - result.seconds),
            "time": time.time(),
            "peak_memory_mb": devices.peak_memory_mb(self.device),
        }
        if self.peak_flops:
            peak = self.peak_flops * collectives.ranks()
            per_token = 3 * flops.nominal / peak
            metrics["mfu"] = rate * per_token
            metrics["mfu_attended"] = rate * 3 * flops.attended / peak
            metrics["mfu_mean"] = statistics.fmean(progress.recent_rates) * per_token
            metrics["mfu_median"] = statistics.median(progress.recent_rates) * per_token
        if len(result.sums.terms) > 1:
            metrics |= result.sums.terms
        if result.loss_scale != 1:
            metrics["loss_scale"] = result.loss_scale
        if result.skipped_because or not result.finite:
            metrics["skipped"] = True
        return metrics

    def evaluation(self, results: dict[str, dict[str, Any]]) -> None:
        metrics = {"step": self.progress.step}
        for name, result in results.items():
            notice(f"step {self.progress.step}  {name}: {in_words(result)}", "progress")
            metrics |= as_metrics(name, result)
        if self.writes:
            self._write(metrics)

    def _write(self, metrics: dict[str, Any]) -> None:
        self.file.write(metrics)
        self.loggers.write(metrics)


def _headline(result: StepResult) -> str:
    """Under reinforcement learning the loss shows no progress."""
    reward = result.figures.get("reward")
    return f"loss {result.loss:.4f}" if reward is None else f"reward {reward:.4f}"
