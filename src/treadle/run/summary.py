"""summary.json: how a run ended."""

import statistics
from typing import Any

import torch

from treadle import collectives
from treadle.job import Job
from treadle.ops import device as devices
from treadle.run.progress import Progress, main_result

FORMAT_VERSION = 1
SUMMARY = "summary.json"


def make_summary(job: Job, status: str, progress: Progress, device: torch.device) -> dict[str, Any]:
    """Every rank calls this."""
    results = progress.best_results if job.settings.tracks_best else progress.results  # of the weights in model/
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "steps": progress.step,
        "tokens": progress.tokens,
        "flops": progress.flops,
        "budget": progress.flops - 6 * _head_size(job) * progress.tokens,
        "parameters": job.model.parameter_count(),
        "active_parameters": job.model.active_parameter_count(),
        "train_seconds": progress.train_seconds,
        "tokens_per_s": statistics.median(progress.recent_rates or [0]),
        "peak_memory_mb": max(collectives.gather(devices.peak_memory_mb(device))),
        "eval": main_result(results) or None,
        "evaluations": results,
        "first_eval": main_result(progress.first_results) or None,
        "best_step": progress.best_step,
        "stopped_early": status == "done" and progress.step < job.steps,
    }


def _head_size(job: Job) -> int:
    try:
        return job.model.head().weight.numel()
    except NotImplementedError:  # a model of the user's own, whose objective needs none
        return 0
