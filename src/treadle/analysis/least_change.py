"""For a run that does not fit in memory, the least change of settings with which it does."""

import io
from collections.abc import Iterator
from contextlib import redirect_stderr
from typing import Any

from treadle.analysis.hardware import ASSUMED_PEAK_FLOPS, Hardware
from treadle.analysis.layouts import Placement, fitting, is_layout_open, place
from treadle.analysis.trial_jobs import Build, without_data
from treadle.errors import InputError
from treadle.job import Job
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.tuning import TuningSettings
from treadle.settings.values import flag

SUGGESTED_RANK = 16
SHORTEST_ROW = 128


def least_change(settings: Settings, job: Job, build: Build, hardware: Hardware) -> dict[str, Any] | None:
    """The flags to add, and the memory that the run then takes. None if no such change is enough."""
    shape = {"seq_len": job.seq_len, "batch_rows": job.settings.batch_rows, "steps": job.steps}
    settings = override(without_data(settings), shape)
    for changes in _ever_larger_changes(job, hardware):
        placement = _best_placement(override(settings, changes), build, hardware)
        if placement is None:
            continue
        flags = []
        for key, value in changes.items():
            flags += [flag(key), str(value)]
        if is_layout_open(settings, hardware):
            flags += placement.flags()
        return {"flags": flags, "peak_memory_mb": placement.peak_bytes / 2**20}
    return None


def _ever_larger_changes(job: Job, hardware: Hardware) -> Iterator[dict[str, Any]]:
    """Each includes those before it. First come the ones that cost only time, and last the one that drops data."""
    settings = job.settings
    changes: dict[str, Any] = {}
    if settings.micro_rows is not None and settings.micro_rows > (job.model.row_group or 1):
        changes["micro_rows"] = job.model.row_group or 1
        yield dict(changes)
    if settings.recompute != "all" and settings.recompute_blocks is None:
        yield changes | {"recompute": "all"}
        if settings.recompute is not None:  # otherwise as many blocks are recomputed as need be
            changes["recompute"] = "all"
    if hardware.device.type != "cpu" and (settings.precision or hardware.precision) == "fp32":
        changes["precision"] = "fp16" if hardware.precision == "fp16" else "bf16"
        yield dict(changes)
    if isinstance(settings, TuningSettings):
        if settings.adapter.rank is None:
            changes["adapter.rank"] = SUGGESTED_RANK
            yield dict(changes)
        if not job.model.quantized_layers:
            changes["quantize"] = "nf4"
            yield dict(changes)
    seq_len = job.seq_len // 2
    while seq_len >= SHORTEST_ROW:
        yield changes | {"seq_len": seq_len}
        seq_len //= 2


def _best_placement(settings: Settings, build: Build, hardware: Hardware) -> Placement | None:
    """None if the run does not fit."""
    try:
        with redirect_stderr(io.StringIO()):  # the first build has given the notices
            job = build(settings)
        if is_layout_open(settings, hardware):
            placements = fitting(job, hardware, hardware.peak_flops or ASSUMED_PEAK_FLOPS)
        else:
            placements = [place(job, hardware, job.settings)]
    except InputError:  # this model or these settings rule the change out
        return None
    return placements[0] if placements and placements[0].fits else None
