"""Timing the real training step, with nothing evaluated and nothing saved."""

import statistics
import time
from typing import Any

import torch

from treadle import collectives
from treadle.errors import RunFailed, notice
from treadle.job import Job
from treadle.ops import device as devices
from treadle.settings.values import flatten
from treadle.step import Trainer


def narrow_parameters(job: Job) -> None:
    """Training never does this, as small updates would be rounded away. Buffers, such as a router's bias, stay."""
    for parameter in job.model.parameters():
        parameter.data = parameter.data.to(torch.bfloat16)


def bench(job: Job, steps: int, warmup: int) -> dict[str, Any]:
    """The job's first steps, of which the first `warmup` are left out of the rates. Every rank gets the result."""
    started, parameter_type = time.perf_counter(), max((p.dtype for p in job.model.parameters()), key=_size)
    trainer, timed = Trainer(job), []
    setup_seconds, layout = max(collectives.gather(time.perf_counter() - started)), trainer.layout
    for step in range(steps):
        done = trainer.step(step)
        if not done.finite:  # such a step skips the optimizer, and would look fast
            raise RunFailed(f"Step {step + 1} is not finite, so its time means nothing. Lower --optim.lr.")
        seconds = max(collectives.gather(done.seconds))  # also starts the ranks' next step together
        flops = job.model.flops(job.seq_len, job.stream.describe(step).get("loops"))
        timed.append({"step": step + 1, "seconds": seconds, "loss": done.loss, "tokens": done.sums.tokens})
        timed[-1] |= {"flops": 3 * flops.nominal * done.sums.tokens, "warmup": step < warmup}
        notice(f"step {step + 1}/{steps}  {seconds:.3f} s")
    counted, device = timed[warmup:], devices.describe(layout.device)
    median = statistics.median(step["seconds"] for step in counted)
    peak = job.settings.peak_flops or devices.peak_flops(device)
    rates = {key: [step[key] / step["seconds"] for step in counted] for key in ("tokens", "flops")}
    shares = [rate / (peak * layout.ranks) for rate in rates["flops"]] if peak else None
    fixed = job.settings.micro_rows is not None
    microbatches, rows = layout.grid.microbatches(job.stream.size(0), layout.micro.rows, fixed)
    return {
        "device": device,
        "layout": layout.grid.flags(),
        "parameters": job.model.parameter_count(),
        "parameter_dtype": _name(parameter_type),
        "compute_dtype": _name(devices.compute_dtype(layout.device, job.settings.precision)),
        "optimizer": job.settings.optim.name,
        "recompute": layout.micro.recompute,
        "microbatches": microbatches,
        "micro_rows": rows,
        "setup_seconds": setup_seconds,
        "compile_seconds": sum(max(0.0, step["seconds"] - median) for step in timed[:warmup]),
        "steps": timed,
        "mean_step_seconds": statistics.fmean(step["seconds"] for step in counted),
        "median_step_seconds": median,
        "tokens_per_s": statistics.median(rates["tokens"]),
        "mean_tokens_per_s": statistics.fmean(rates["tokens"]),
        "mfu": shares and statistics.median(shares),
        "mean_mfu": shares and statistics.fmean(shares),
        "mfu_attended": shares and statistics.median(shares) * flops.attended / flops.nominal,
        "peak_memory_mb": collectives.gather(devices.peak_memory_mb(layout.device)),
        "settings": flatten(job.settings),
    }


def _size(dtype: torch.dtype) -> int:
    return dtype.itemsize


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
