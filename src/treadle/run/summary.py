"""summary.json: how a run ended, and the figures of the weights in model/."""

import statistics
from typing import Any

import torch

from treadle import collectives
from treadle.job import Job
from treadle.ops import device as devices
from treadle.run.announcing import uses_of
from treadle.run.best import main_result
from treadle.run.progress import Progress
from treadle.run.record import SUMMARY_VERSION
from treadle.run.shipping import Candidate, ships_ema
from treadle.storage.files import without_nan


def make_summary(
    job: Job, status: str, progress: Progress, device: torch.device, shipped: Candidate | None, head_size: int
) -> dict[str, Any]:
    """Every rank calls this. `head_size` is the number of weights in the model's head."""
    model, results = None, None
    if shipped is not None:
        model = {"step": shipped.step, "weights": "ema" if ships_ema(job) else "live"}
        results = shipped.results
    summary = {
        "format_version": SUMMARY_VERSION,
        "status": status,
        "steps": progress.step,
        "tokens": progress.tokens,
        "flops": progress.flops,
        "budget": progress.flops - 6 * head_size * progress.tokens,
        "parameters": job.model.parameter_count(),
        "active_parameters": job.model.active_parameter_count(),
        "train_seconds": progress.train_seconds,
        "compile_seconds": progress.compile_seconds,
        "tokens_per_s": statistics.median(progress.recent_rates or [0]),
        "peak_memory_mb": max(collectives.gather(devices.peak_memory_mb(device))),
        "model": model,
        "uses": uses_of(job),
        "eval": main_result(results) or None,
        "evaluations": results,
        "first_eval": main_result(progress.first_results) or None,
        "first_evaluations": progress.first_results,
        "last_eval": main_result(progress.results) or None,
        "best_step": progress.best_step,
        "stopped_early": status == "done" and progress.step < job.steps,
    }
    return without_nan(summary)
