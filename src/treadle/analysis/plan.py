"""What `train` would do with a job, as plain data. It allocates no weights and touches no run folder."""

import copy
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil

from treadle.analysis.hardware import Hardware
from treadle.analysis.layouts import Placement, fitting, place
from treadle.data.stream import CyclingStream
from treadle.errors import InputError
from treadle.job import Job
from treadle.models.parameters import initial_values, specs
from treadle.ops import device as devices
from treadle.parallel.grid import AXES, expert_stacks
from treadle.recipes.registry import preset
from treadle.run.folder import RunFolder
from treadle.run.record import definition
from treadle.settings.values import flatten
from treadle.storage.cache import digest

FORMAT_VERSION = 1
MB = 2**20
LIBRARIES_MB = 60
"""Code and buffers of PyTorch that a process first touches when it trains."""
SHOWN_LAYOUTS = 8


def plan(job: Job, hardware: Hardware, mfu: float) -> dict[str, Any]:
    """On hardware that is not here and with no layout given, it is the plan of the best layout that fits."""
    _check_start(job)
    rate = (hardware.peak_flops or 1e15) * mfu
    free = not hardware.here and not any(key.startswith("layout.") for key in job.settings.given)
    ranked = fitting(job, hardware, rate) if free else []
    placement = ranked[0] if ranked else place(job, hardware, job.settings)
    work = _work(job)
    return {
        "format_version": FORMAT_VERSION,
        "recipe": job.settings.recipe,
        "fingerprint": digest(definition(job)),
        "parameters": job.model.parameter_count(),
        "active_parameters": job.model.active_parameter_count(),
        "optimizer_groups": _groups(job),
        **work,
        "rate_curve": [[step + 1, (job.settings.optim.lr or 0) * job.optimizer.factor(step)] for step in _turns(job)],
        "data": {key: value for key, value in job.facts.items() if key != "heuristic"} if job.settings.data else None,
        "mixture": job.facts.get("mixture"),
        "hardware": {"name": hardware.name, "ranks": hardware.ranks, "memory_mb": hardware.memory / MB},
        "mfu": mfu if hardware.peak_flops else None,
        "hours": work["flops"] / (rate * hardware.ranks) / 3600 if hardware.peak_flops else None,
        **_placed(placement),
        **_disk(job),
        "layouts": [_ranked(other, ranked[0], rate) for other in ranked[:SHOWN_LAYOUTS]] if free else None,
        "warnings": _warnings(job, placement),
        "settings": _origins(job),
        "tensors": _tensors(placement),
    }


def _check_start(job: Job) -> None:
    """The optimizer's own check of the starting weights, on a corner of each."""
    optimizer, roles, shapes = copy.copy(job.optimizer), specs(job.model), dict(job.model.named_parameters())
    fresh = {name: spec.init for name, spec in roles.items() if name not in job.weights and shapes[name].requires_grad}
    corners = {
        name: initial_values(init, (8, 8), 0, name) for name, init in fresh.items() if init and shapes[name].ndim > 1
    }
    optimizer.bind(corners, roles)
    optimizer.check_start()


def _spread(steps: int, count: int) -> Sequence[int]:
    return sorted({(steps - 1) * n // (count - 1) for n in range(count)})


def _turns(job: Job) -> Sequence[int]:
    """Steps that show the schedule's shape."""
    schedule = job.optimizer.schedule
    corners = (schedule.warmup_steps or 0, job.steps - (schedule.decay_steps or 0))
    return sorted({*_spread(job.steps, 41), *(step for step in corners if step < job.steps)})


def _work(job: Job) -> dict[str, Any]:
    stream, model = job.stream, job.model
    rows = stream.first_row(job.steps) if isinstance(stream, CyclingStream) else sum(map(stream.size, range(job.steps)))
    # Packed rows hold some padding, which a sample shows.
    sample = [stream.rows(step, 0, min(4, stream.size(step))) for step in _spread(job.steps, 16)]
    taken = sum(min(4, stream.size(step)) for step in _spread(job.steps, 16))
    tokens = round(rows * sum(batch.real_tokens() for batch in sample) / taken)
    loops = [stream.describe(step).get("loops") for step in _spread(job.steps, 200 if model.looped else 2)]
    costs = {count: model.flops(job.seq_len, count) for count in set(loops)}
    nominal, attended = (
        3 * tokens * statistics.fmean(kind) for kind in zip(*map(costs.__getitem__, loops), strict=True)
    )
    return {
        **{"steps": job.steps, "batch_rows": job.settings.batch_rows, "seq_len": job.seq_len, "tokens": tokens},
        **{"flops": nominal, "flops_attended": attended, "budget": nominal - 6 * model.head().weight.numel() * tokens},
    }


def _groups(job: Job) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    roles, optimizer = specs(job.model), job.optimizer
    for name, parameter in job.model.named_parameters():
        role = roles[name].role
        rule = {"rule": type(optimizer.rule(role)).__name__, "lr": optimizer.peak_rate(role)}
        key, how = (role.value, rule) if parameter.requires_grad else ("frozen", {})
        groups.setdefault(key, {"parameters": 0, **how})["parameters"] += parameter.numel()
    return groups


def _placed(placement: Placement) -> dict[str, Any]:
    grid, (count, rows), memory = placement.grid, placement.microbatches, dict(placement.memory)
    if not devices.is_accelerator(placement.hardware.device):
        # A CPU run reports all that is resident. This process has already loaded what that one would.
        memory["process"] = psutil.Process().memory_info().rss + LIBRARIES_MB * MB
    return {
        "fits": placement.fits,
        "peak_memory_mb": sum(memory.values()) / MB,
        "memory_bytes": memory,
        "grid": dict(zip(AXES, grid.shape, strict=True)),
        "schedule": grid.layout.schedule if grid.layout.pipeline > 1 else None,
        "layers_per_stage": list(grid.layers),
        "microbatches": count,
        "micro_rows": rows,
        "workers": placement.micro.workers,
        "recompute": placement.micro.recompute,
        "idle_share": placement.idle_share,
        "bytes_sent_per_step": sum(placement.sent.values()),
        "bytes_sent_by_axis": placement.sent,
    }


def _disk(job: Job) -> dict[str, Any]:
    s, roles, borrowed = job.settings, specs(job.model), job.model.borrowed()
    weights = {name: p for name, p in job.model.named_parameters() if name not in borrowed}
    trained = {name: p for name, p in weights.items() if p.requires_grad}
    model = 4 * sum(p.numel() for p in weights.values())
    slots = {name: len(job.optimizer.rule(roles[name].role).slots) + (s.ema is not None) for name in trained}
    checkpoint = model + 4 * sum(p.numel() * slots[name] for name, p in trained.items())
    for_good = len([step for step in s.keep_steps if step < job.steps]) + s.tracks_best
    for_good += (job.steps - 1) // s.keep_every if s.keep_every else 0
    kept = min(job.steps, for_good + s.keep_last + 1)  # the oldest goes only once the newest is whole
    return {"checkpoint_bytes": checkpoint, "checkpoints_at_once": kept, "disk_bytes": kept * checkpoint + model}


def _ranked(placement: Placement, best: Placement, rate: float) -> dict[str, Any]:
    flags = placement.grid.flags().split()[2:]
    if placement.settings.recompute != placement.job.settings.recompute:
        flags += ["--recompute", placement.micro.recompute]
    return {
        "flags": flags,
        "relative_time": placement.seconds(rate) / best.seconds(rate),
        "peak_memory_mb": sum(placement.memory.values()) / MB,
        "idle_share": placement.idle_share,
        "bytes_sent_per_step": sum(placement.sent.values()),
    }


def _warnings(job: Job, placement: Placement) -> list[str]:
    found = [job.facts.get("heuristic", {}).get("warning"), placement.refusal]
    if not placement.fits and placement.micro.recompute == "none":
        lean = place(job, placement.hardware, replace(job.settings, recompute="all"))
        found.append(f"With --recompute all it fits, in {sum(lean.memory.values()) / 2**30:.1f} GiB." * lean.fits)
    try:
        RunFolder(job.settings.run_folder, job).check()
    except InputError as error:
        found.append(f"train would refuse: {error}")
    return [warning for warning in found if warning]


def _origins(job: Job) -> dict[str, dict[str, Any]]:
    defaults, fitted = flatten(preset(job.settings.recipe)), job.facts.get("heuristic", {}).get("derived", ())

    def origin(key: str, value: object) -> str:
        if key in job.settings.given:
            return "user"
        return "heuristic" if key in fitted else "default" if value == defaults.get(key) else "derived"

    return {key: {"value": value, "from": origin(key, value)} for key, value in flatten(job.settings).items()}


def _tensors(placement: Placement) -> dict[str, dict[str, Any]]:
    """Each parameter's shape, the stages that use it, and the axes of the grid over which its rows are split."""
    grid, model = placement.grid, placement.job.model
    stacks, whole = expert_stacks(model), grid.never_sharded()
    stages = [{p for module in grid.modules(n) for p in module.parameters()} for n in range(grid.layout.stages)]
    return {
        name: {
            "shape": list(p.shape),
            "stages": [stage for stage, used in enumerate(stages) if p in used],
            "split_over": ["expert"] * (p in stacks and grid.layout.expert > 1)
            + ["shard"] * (p not in whole and grid.layout.shard > 1),
        }
        for name, p in model.named_parameters()
    }
