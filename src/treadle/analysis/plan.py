"""What `train` would do with a job, as plain data. It allocates no weights and touches no run folder."""

import copy
import statistics
from collections.abc import Mapping
from typing import Any

import psutil
from torch import nn

from treadle.analysis.hardware import ASSUMED_PEAK_FLOPS, Hardware
from treadle.analysis.layouts import Placement, fitting, is_layout_open, place
from treadle.analysis.memory import FP32_BYTES
from treadle.analysis.post_training import PostTrainingCosts
from treadle.data.stream import CyclingStream
from treadle.errors import InputError
from treadle.job import Job
from treadle.models.parameters import dense_shapes, initial_values, specs
from treadle.ops import device as devices
from treadle.parallel.grid import AXES, expert_stacks
from treadle.parallel.idling import idling_advice
from treadle.redaction import values_without_secrets
from treadle.run.best import keeps_best
from treadle.run.folder import RunFolder
from treadle.run.record import definition
from treadle.settings.fork import Fork
from treadle.settings.run import Settings
from treadle.settings.values import flatten
from treadle.storage.fingerprints import digest

FORMAT_VERSION = 1
MB = 2**20
LIBRARIES_MB = 60
"""Code and buffers of PyTorch that a process first touches when it trains."""
SHOWN_LAYOUTS = 8


def plan_job(job: Job, hardware: Hardware, mfu: float, defaults: Settings) -> dict[str, Any]:
    """On hardware that is not here and with no layout given, it is the plan of the best layout that fits.

    `defaults` are the settings of the job's preset, which tell a default from a derived value.
    """
    _check_start(job)
    flops_a_second = (hardware.peak_flops or ASSUMED_PEAK_FLOPS) * mfu
    ranked = []
    layouts = None
    if is_layout_open(job.settings, hardware):
        ranked = fitting(job, hardware, flops_a_second)
        layouts = [_layout_figures(other, ranked[0], flops_a_second) for other in ranked[:SHOWN_LAYOUTS]]
    placement = ranked[0] if ranked else place(job, hardware, job.settings)

    work = _work(job)
    hours = None
    if hardware.peak_flops:
        hours = share_to_train(work) * work["flops"] / (flops_a_second * hardware.ranks) / 3600
    data = None
    if job.settings.data:
        data = {key: value for key, value in job.facts.items() if key != "heuristic"}
    return {
        "format_version": FORMAT_VERSION,
        "recipe": job.settings.recipe,
        "fingerprint": digest(definition(job)),
        "parameters": job.model.parameter_count(),
        "active_parameters": job.model.active_parameter_count(),
        "optimizer_groups": _optimizer_groups(job),
        **work,
        "rate_curve": _rate_curve(job),
        "data": data,
        "mixture": job.facts.get("mixture"),
        "hardware": {
            "name": hardware.name,
            "device": hardware.device.type,
            "here": hardware.here,
            "ranks": hardware.ranks,
            "memory_mb": hardware.memory / MB,
        },
        "mfu": mfu if hardware.peak_flops else None,
        "hours": hours,
        **_placement_figures(placement),
        **_disk(job),
        "layouts": layouts,
        "warnings": _warnings(job, placement),
        "settings": _origins(job, defaults),
        "tensors": _tensors(placement),
    }


def share_to_train(plan: Mapping[str, Any]) -> float:
    """A branch's steps, tokens and FLOPs count from the start of its parent, whose part is done already."""
    return 1 - plan["parent_steps"] / plan["steps"]


def _check_start(job: Job) -> None:
    """The optimizer's own check of the starting weights, on a small stand-in for each freshly initialised matrix."""
    parameter_specs = specs(job.model)
    parameters = dict(job.model.named_parameters())
    stand_ins = {}
    for name, spec in parameter_specs.items():
        if name in job.weights or spec.init is None:
            continue
        if parameters[name].requires_grad and parameters[name].ndim > 1:
            stand_ins[name] = initial_values(spec.init, (8, 8), 0, name)
    optimizer = copy.copy(job.optimizer)
    optimizer.bind(stand_ins, parameter_specs)
    optimizer.check_start()


def _evenly_spaced(steps: int, count: int) -> list[int]:
    """At most `count` steps, from the first to the last."""
    return sorted({(steps - 1) * n // (count - 1) for n in range(count)})


def _rate_curve(job: Job) -> list[list[float]]:
    """Pairs of step (from 1) and learning rate, enough to show the schedule's shape."""
    schedule = job.optimizer.schedule
    steps = set(_evenly_spaced(job.steps, 41))
    warmup_end = schedule.warmup_steps or 0
    decay_start = job.steps - (schedule.decay_steps or 0)
    for step in (warmup_end, decay_start):
        if step < job.steps:
            steps.add(step)
    peak = job.settings.optim.lr or 0
    return [[step + 1, peak * job.optimizer.factor(step)] for step in sorted(steps)]


def _work(job: Job) -> dict[str, Any]:
    post_training = PostTrainingCosts(job)
    tokens = post_training.trained_tokens(*_rows_and_tokens(job))
    # A looped model's cost follows each step's loop count.
    sampled_steps = _evenly_spaced(job.steps, 200 if job.model.looped else 2)
    loop_counts = [job.stream.describe(step).get("loops") for step in sampled_steps]
    costs = {loops: job.model.flops(job.seq_len, loops) for loops in set(loop_counts)}
    # Forward and backward together cost three forward passes.
    passes = 3 * job.updates_per_step
    nominal = passes * tokens * statistics.fmean(costs[loops].nominal for loops in loop_counts)
    attended = passes * tokens * statistics.fmean(costs[loops].attended for loops in loop_counts)
    head_flops = 2 * passes * job.model.head().weight.numel() * tokens
    further_nominal, further_attended = post_training.further_flops()
    fork = Fork.of(job.settings)
    return {
        "steps": job.steps,
        "parent_steps": 0 if fork is None else fork.step,
        "batch_rows": job.settings.batch_rows,
        "seq_len": job.seq_len,
        "tokens": tokens,
        "generation": post_training.generation(),
        "flops": nominal + tokens * further_nominal,
        "flops_attended": attended + tokens * further_attended,
        "budget": nominal - head_flops,
    }


def _rows_and_tokens(job: Job) -> tuple[int, int]:
    """What the whole run reads. Packed rows hold some padding, so the tokens are estimated from a sample of them."""
    stream = job.stream
    if isinstance(stream, CyclingStream):
        rows = stream.first_row(job.steps)
    else:
        rows = sum(stream.size(step) for step in range(job.steps))
    sampled_rows = 0
    sampled_tokens = 0
    for step in _evenly_spaced(job.steps, 16):
        count = min(4, stream.size(step))
        sampled_rows += count
        sampled_tokens += stream.rows(step, 0, count).real_tokens()
    return rows, round(rows * sampled_tokens / sampled_rows)


def _optimizer_groups(job: Job) -> dict[str, dict[str, Any]]:
    parameter_specs = specs(job.model)
    shapes = dense_shapes(job.model)
    groups: dict[str, dict[str, Any]] = {}
    for name, parameter in job.model.named_parameters():
        if parameter.requires_grad:
            role = parameter_specs[name].role
            rule = type(job.optimizer.rule(role)).__name__
            group = groups.setdefault(role.value, {"parameters": 0, "rule": rule, "lr": job.optimizer.peak_rate(role)})
        elif parameter_specs[name].packing is not None:
            group = groups.setdefault("frozen in 4 bits", {"parameters": 0})
        else:
            group = groups.setdefault("frozen", {"parameters": 0})
        group["parameters"] += shapes[name].numel()
    return groups


def _placement_figures(placement: Placement) -> dict[str, Any]:
    grid = placement.grid
    count, rows = placement.microbatches
    memory = dict(placement.memory)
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
        "recomputed_share": placement.micro.recomputed_share,
        "idle_share": placement.idle_share,
        "bytes_sent_per_step": sum(placement.sent.values()),
        "bytes_sent_by_axis": placement.sent,
    }


def _disk(job: Job) -> dict[str, Any]:
    parameter_specs = specs(job.model)
    borrowed = job.model.borrowed()
    model_bytes = 0
    state_bytes = 0
    for name, parameter in job.model.named_parameters():
        if name in borrowed:
            continue
        size = FP32_BYTES * parameter.numel()
        model_bytes += size
        if parameter.requires_grad:
            state_bytes += size * len(job.optimizer.rule(parameter_specs[name].role).slots)
            if job.settings.ema is not None:
                state_bytes += size
    checkpoint_bytes = model_bytes + state_bytes
    checkpoints = _most_checkpoints_at_once(job)
    return {
        "checkpoint_bytes": checkpoint_bytes,
        "checkpoints_at_once": checkpoints,
        "disk_bytes": checkpoints * checkpoint_bytes + model_bytes,
    }


def _most_checkpoints_at_once(job: Job) -> int:
    settings = job.settings
    count = settings.keep_last + 1  # the oldest goes only once the newest is whole
    count += len([step for step in settings.keep_steps if step < job.steps])
    if settings.keep_every:
        count += (job.steps - 1) // settings.keep_every
    if keeps_best(job):
        count += 1
    return min(count, job.steps)


def _layout_figures(placement: Placement, best: Placement, flops_a_second: float) -> dict[str, Any]:
    return {
        "flags": placement.flags(),
        "relative_time": placement.seconds(flops_a_second) / best.seconds(flops_a_second),
        "peak_memory_mb": placement.peak_bytes / MB,
        "idle_share": placement.idle_share,
        "bytes_sent_per_step": sum(placement.sent.values()),
    }


def _warnings(job: Job, placement: Placement) -> list[str]:
    warnings = []
    heuristic = job.facts.get("heuristic", {})
    if heuristic.get("warning"):
        warnings.append(heuristic["warning"])
    if placement.refusal:
        warnings.append(placement.refusal)
    advice = idling_advice(job, placement.grid)
    if advice is not None:
        warnings.append(advice)
    try:
        RunFolder(job.settings.run_folder, job).check()
    except InputError as error:
        warnings.append(f"train would refuse: {error}")
    return warnings


def _origins(job: Job, defaults: Settings) -> dict[str, dict[str, Any]]:
    """Each setting's value, and where it came from."""
    default_values = flatten(defaults)
    from_heuristic = job.facts.get("heuristic", {}).get("derived", ())
    origins = {}
    for key, value in flatten(job.settings).items():
        if key in job.settings.given:
            origin = "user"
        elif key in from_heuristic:
            origin = "heuristic"
        elif value == default_values.get(key):
            origin = "default"
        else:
            origin = "derived"
        origins[key] = {"value": values_without_secrets(value), "from": origin}
    return origins


def _tensors(placement: Placement) -> dict[str, dict[str, Any]]:
    """Each parameter's shape, the stages that use it, and the axes of the grid over which its rows are split."""
    grid = placement.grid
    model = placement.job.model
    stacks = expert_stacks(model)
    never_sharded = grid.never_sharded()
    parameters_by_stage = []
    for stage in range(grid.layout.stages):
        used: set[nn.Parameter] = set()
        for module in grid.modules(stage):
            used.update(module.parameters())
        parameters_by_stage.append(used)

    shapes = dense_shapes(model)
    tensors = {}
    for name, parameter in model.named_parameters():
        split_over = []
        if grid.layout.expert > 1 and parameter in stacks:
            split_over.append("expert")
        if grid.layout.shard > 1 and parameter not in never_sharded:
            split_over.append("shard")
        stages = [stage for stage, used in enumerate(parameters_by_stage) if parameter in used]
        tensors[name] = {"shape": list(shapes[name]), "stages": stages, "split_over": split_over}
    return tensors
