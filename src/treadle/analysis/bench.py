"""Timing the real training step, with nothing evaluated and nothing saved."""

import statistics
import time
from typing import Any

import torch

from treadle import collectives
from treadle.analysis.post_training import PostTrainingCosts
from treadle.analysis.trial_jobs import Build
from treadle.errors import RunFailed, SettingsError, notice
from treadle.job import Job
from treadle.models.base import Flops
from treadle.ops import device as devices
from treadle.redaction import values_without_secrets
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import flatten
from treadle.step import Trainer


def job_to_bench(settings: Settings, build: Build, steps: int, bf16_parameters: bool) -> Job:
    """The run's own job, which must have that many steps."""
    if settings.minutes is not None:
        settings = override(settings, {"steps": steps})
    job = build(settings)
    if job.steps < steps:
        raise SettingsError(f"This run has only {job.steps} steps. Say how many to time with --steps.")
    if bf16_parameters:
        # Training never does this, as small updates would be rounded away. Buffers, such as a router's bias, stay.
        for parameter in job.model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(torch.bfloat16)
    return job


def bench(job: Job, steps: int, warmup: int) -> dict[str, Any]:
    """The job's first steps, of which the first `warmup` are left out of the rates. Every rank gets the result."""
    started = time.perf_counter()
    dtypes = [parameter.dtype for parameter in job.model.parameters()]
    parameter_dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
    trainer = Trainer(job.for_timing())
    layout = trainer.layout
    setup_seconds = max(collectives.gather(time.perf_counter() - started))

    timings = []
    for step in range(steps):
        timing = _time_step(trainer, step)
        timing["warmup"] = step < warmup
        timings.append(timing)
        notice(f"step {step + 1}/{steps}  {timing['seconds']:.3f} s")

    counted = timings[warmup:]
    step_seconds = [timing["seconds"] for timing in counted]
    median_seconds = statistics.median(step_seconds)
    token_rates = [timing["tokens"] / timing["seconds"] for timing in counted]
    device = devices.describe(layout.device)
    rows_fixed = job.settings.micro_rows is not None
    rows = PostTrainingCosts(job).trained_rows(job.stream.size(0))
    microbatches, micro_rows = layout.grid.microbatches(rows, layout.micro.rows, rows_fixed)
    return {
        "device": device,
        "layout": layout.grid.flags(),
        "parameters": job.model.parameter_count(),
        "parameter_dtype": _dtype_name(parameter_dtype),
        "compute_dtype": _dtype_name(devices.compute_dtype(layout.device, job.settings.precision)),
        "optimizer": job.settings.optim.name,
        "recompute": layout.micro.recompute,
        "microbatches": microbatches,
        "micro_rows": micro_rows,
        "setup_seconds": setup_seconds,
        "compile_seconds": sum(max(0.0, timing["seconds"] - median_seconds) for timing in timings[:warmup]),
        "steps": timings,
        "mean_step_seconds": statistics.fmean(step_seconds),
        "median_step_seconds": median_seconds,
        "tokens_per_s": statistics.median(token_rates),
        "mean_tokens_per_s": statistics.fmean(token_rates),
        **_mfu(job, counted, device, layout.ranks),
        "peak_memory_mb": collectives.gather(devices.peak_memory_mb(layout.device)),
        "settings": values_without_secrets(flatten(job.settings)),
    }


def _time_step(trainer: Trainer, step: int) -> dict[str, Any]:
    result = trainer.step(step)
    while result.overflowed:  # the loss scale has been halved
        result = trainer.step(step)
    if not result.finite:  # such a step skips the optimizer, and would look fast
        raise RunFailed(f"Step {step + 1} is not finite, so its time means nothing. Lower --optim.lr.")
    seconds = max(collectives.gather(result.seconds))  # also starts the ranks' next step together
    tokens = result.sums.tokens
    flops = 3 * _forward_flops(trainer.job, step).nominal * tokens
    return {"step": step + 1, "seconds": seconds, "loss": result.loss, "tokens": tokens, "flops": flops}


def _mfu(job: Job, timings: list[dict[str, Any]], device: str, ranks: int) -> dict[str, float | None]:
    """Model FLOPs utilisation: the share of the devices' peak rate that the steps reached."""
    peak_flops = job.settings.peak_flops or devices.peak_flops(device)
    if not peak_flops:
        return {"mfu": None, "mean_mfu": None, "mfu_attended": None}
    shares = [timing["flops"] / timing["seconds"] / (peak_flops * ranks) for timing in timings]
    median = statistics.median(shares)
    flops = _forward_flops(job, timings[-1]["step"] - 1)
    return {
        "mfu": median,
        "mean_mfu": statistics.fmean(shares),
        "mfu_attended": median * flops.attended / flops.nominal,
    }


def _forward_flops(job: Job, step: int) -> Flops:
    """For one token of a step, whose loop count may be its own."""
    return job.model.flops(job.seq_len, job.stream.describe(step).get("loops"))


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
