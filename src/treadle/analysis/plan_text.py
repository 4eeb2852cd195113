"""A plan, to be read at a glance."""

import bisect
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from treadle.analysis.formatting import aligned, brief, counted, in_bytes

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_BARS = 41
_SHOWN_COMPONENTS = 8
"""Of a mixture, without --verbose."""

Row = tuple[str, str]
"""A label and its text."""


def plan_text(plan: Mapping[str, Any], verbose: bool) -> str:
    rows = [*_run_rows(plan), *_data_rows(plan, verbose), *_machine_rows(plan)]
    parts = [aligned(rows)]
    if plan["layouts"] and plan["hardware"]["ranks"] > 1:
        parts.append(_layouts_table(plan["layouts"]))
    if plan["layouts"]:
        parts.append(plan["command"])
    if not plan["fits"]:
        parts.append(_remedy(plan["least_change"]))
    if verbose:
        settings = [[key, brief(setting["value"]), setting["from"]] for key, setting in plan["settings"].items()]
        tensors = [_tensor_cells(name, tensor) for name, tensor in plan["tensors"].items()]
        parts += [aligned(settings), aligned(tensors)]
    return "\n\n".join([*parts, *plan["warnings"]])


def _remedy(change: Mapping[str, Any] | None) -> str:
    if change is None:
        return "No layout fits, even with short sequences. Add devices, or choose a smaller model."
    return f"With {' '.join(change['flags'])} it fits, in {in_bytes(change['peak_memory_mb'] * 2**20)}."


def _run_rows(plan: Mapping[str, Any]) -> list[Row]:
    size = f"{plan['parameters']:,} parameters"
    if plan["active_parameters"] != plan["parameters"]:
        size += f", {plan['active_parameters']:,} active"
    rows = [("Run", f"{plan['recipe']}, fingerprint {plan['fingerprint'][:12]}"), ("Model", size)]
    for role, group in plan["optimizer_groups"].items():
        text = f"{group['parameters']:,}"
        if "rule" in group:
            text += f" by {group['rule']} at a learning rate of {group['lr']:.3g}"
        rows.append((f"  {role}", text))
    batch = f"{counted(plan['batch_rows'], 'sequence')} of {plan['seq_len']:,}"
    rows.append(("Length", f"{counted(plan['steps'], 'step')} of {batch}: {plan['tokens']:,} tokens"))
    if plan["parent_steps"]:
        rows.append(("", f"of which the parent has trained {counted(plan['parent_steps'], 'step')}"))
    generation = plan["generation"]
    if generation:
        completions = counted(generation["completions_per_step"], "completion")
        limit = generation["max_tokens"]
        rows.append(("Generation", f"{completions} a step, counted at their limit of {limit:,} tokens"))
    flops = f"{plan['flops']:.3g} nominal, {plan['flops_attended']:.3g} attended, {plan['budget']:.3g} without the head"
    rows.append(("FLOPs", flops))
    rows.append(("Learning rate", _rate_curve(plan["rate_curve"])))
    return rows


def _rate_curve(points: Sequence[Sequence[float]]) -> str:
    steps, rates = zip(*points, strict=True)
    peak = max(rates)
    bars = ""
    for n in range(_CURVE_BARS):
        step = steps[-1] * n / (_CURVE_BARS - 1)
        rate = rates[bisect.bisect_left(steps, step)]
        height = round((len(_BARS) - 1) * rate / peak) if peak else 0
        bars += _BARS[height]
    return f"{bars} peak {peak:.3g}, last {rates[-1]:.3g}"


def _data_rows(plan: Mapping[str, Any], verbose: bool) -> list[Row]:
    data = plan["data"]
    if data is None:
        rows = [("Data", "none read")]
    else:
        rows = [("Data", f"{data.get('rows', 0):,} sequences, {data.get('epochs', 0):.3g} epochs")]
    if plan["mixture"]:
        rows += _mixture_rows(plan["mixture"], verbose)
    return rows


def _mixture_rows(mixture: Mapping[str, Any], verbose: bool) -> list[Row]:
    starts = ", ".join(f"{stage['first_step']:,}" for stage in mixture["stages"])
    rows = [("Mixture", f"blocks of {mixture['block_rows']:,} sequences; stages begin after step {starts}")]
    largest_first = sorted(mixture["components"].items(), key=lambda item: -item[1]["tokens"])
    shown = largest_first if verbose else largest_first[:_SHOWN_COMPONENTS]
    for name, figures in shown:
        counts = ", then ".join(str(stage["rows_per_block"][name]) for stage in mixture["stages"])
        text = f"{counts} sequences a block; {figures['tokens']:,} tokens"
        if "epochs" in figures:
            text += f", {figures['epochs']:.3g} epochs"
        rows.append((f"  {name}", text))
    if len(shown) < len(largest_first):
        rows.append(("", f"and {len(largest_first) - len(shown)} more"))
    return rows


def _machine_rows(plan: Mapping[str, Any]) -> list[Row]:
    hardware = plan["hardware"]
    machines = f"{hardware['ranks']} x {hardware['name']}"
    grid = " x ".join(f"{axis} {size}" for axis, size in plan["grid"].items() if size > 1)
    if grid:
        machines += f": {grid}"
    rows = [("Hardware", machines)]

    if plan["schedule"]:
        layers = brief(plan["layers_per_stage"])
        rows.append(("Pipeline", f"{plan['schedule']}, idle {plan['idle_share']:.1%}; layers {layers}"))

    microbatches = f"{plan['microbatches']} of {counted(plan['micro_rows'], 'sequence')} on each rank"
    if plan["workers"] > 1:
        microbatches += f", {plan['workers']} at a time"
    recompute = plan["recompute"]
    if 0 < plan["recomputed_share"] < 1:
        recompute = f"{plan['recomputed_share']:.0%} of the blocks"
    rows.append(("Microbatches", f"{microbatches}; activation checkpointing: {recompute}"))

    needed = in_bytes(plan["peak_memory_mb"] * 2**20)
    available = in_bytes(hardware["memory_mb"] * 2**20)
    verdict = "fits" if plan["fits"] else "DOES NOT FIT"
    rows.append(("Memory", f"{needed} of {available} a rank: {verdict}"))
    rows.append(("", _breakdown(plan["memory_bytes"])))
    if plan["bytes_sent_per_step"]:
        rows.append(("Sent a step", _breakdown(plan["bytes_sent_by_axis"])))
    disk = f"{in_bytes(plan['disk_bytes'])} at most; a checkpoint is {in_bytes(plan['checkpoint_bytes'])}"
    rows.append(("Disk", disk))
    rows.append(("Time", _duration(plan)))
    return rows


def _duration(plan: Mapping[str, Any]) -> str:
    if "seconds" in plan:
        return f"{timedelta(seconds=round(plan['seconds']))}, from a few steps timed here"
    if plan["hours"] is None and not plan["hardware"]["here"]:
        return "give the device's peak rate with --peak-flops"
    if plan["hours"] is None:
        return "add --time to measure it here"
    decimals = 1 if plan["hours"] >= 1 else 3
    duration = f"{plan['hours']:,.{decimals}f} hours at a nominal MFU of {plan['mfu']:.1%}"
    if plan["generation"]:
        duration += ", which generation will not reach: measure it there with --time"
    return duration


def _layouts_table(layouts: Sequence[Mapping[str, Any]]) -> str:
    table = [["time", "memory", "idle", "sent", "layouts that fit, the best first"]]
    for layout in layouts:
        cells = [
            f"{layout['relative_time']:.2f}",
            in_bytes(layout["peak_memory_mb"] * 2**20),
            f"{layout['idle_share']:.0%}",
            in_bytes(layout["bytes_sent_per_step"]),
            " ".join(layout["flags"]) or "a whole copy on each rank",
        ]
        table.append(cells)
    return aligned(table)


def _tensor_cells(name: str, tensor: Mapping[str, Any]) -> list[str]:
    shape = "x".join(map(str, tensor["shape"]))
    split = "whole"
    if tensor["split_over"]:
        split = f"split over {' and '.join(tensor['split_over'])}"
    return [name, shape, f"stage {brief(tensor['stages'])}", split]


def _breakdown(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {in_bytes(amount)}" for name, amount in amounts.items() if amount)
