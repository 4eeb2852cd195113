"""A plan, to be read at a glance."""

import bisect
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from treadle.analysis.compare_text import aligned
from treadle.analysis.runs import brief

_BARS = "▁▂▃▄▅▆▇█"
_FEW = 8
"""Of a mixture's components."""


def plan_text(plan: Mapping[str, Any], verbose: bool) -> str:
    rows = [*_run(plan), *_data(plan, verbose), *_machine(plan)]
    parts = [aligned([[label, text] for label, text in rows if text])]
    if plan["layouts"]:
        table = [["time", "memory", "idle", "sent", "layouts that fit, the best first"]]
        for layout in plan["layouts"]:
            figures = [f"{layout['relative_time']:.2f}", _bytes(layout["peak_memory_mb"] * 2**20)]
            figures += [f"{layout['idle_share']:.0%}", _bytes(layout["bytes_sent_per_step"])]
            table.append([*figures, " ".join(layout["flags"]) or "a whole copy on each rank"])
        parts += [aligned(table), plan["command"]]
    elif plan["layouts"] is not None:
        parts.append("No layout fits. Add devices, or lower --seq-len.")
    if verbose:
        parts.append(aligned([[key, brief(s["value"]), s["from"]] for key, s in plan["settings"].items()]))
        parts.append(aligned([_tensor(name, tensor) for name, tensor in plan["tensors"].items()]))
    return "\n\n".join([*parts, *plan["warnings"]])


def _run(plan: Mapping[str, Any]) -> list[tuple[str, str]]:
    active = plan["active_parameters"]
    rows = [
        ("Run", f"{plan['recipe']}, fingerprint {plan['fingerprint'][:12]}"),
        ("Model", f"{plan['parameters']:,} parameters" + f", {active:,} active" * (active != plan["parameters"])),
    ]
    for role, group in plan["optimizer_groups"].items():
        rule = f" by {group['rule']} at {group['lr']:.3g}" if "rule" in group else ""
        rows.append((f"  {role}", f"{group['parameters']:,}{rule}"))
    steps, rates = zip(*plan["rate_curve"], strict=True)
    evenly = [rates[bisect.bisect_left(steps, steps[-1] * n / 40)] for n in range(41)]
    curve = "".join(_BARS[round(7 * rate / (max(rates) or 1))] for rate in evenly)
    batch = f"{_count(plan['batch_rows'], 'row')} of {plan['seq_len']:,}"
    length = f"{_count(plan['steps'], 'step')} of {batch}: {plan['tokens']:,} tokens"
    flops = f"{plan['flops']:.3g} nominal, {plan['flops_attended']:.3g} attended, {plan['budget']:.3g} without the head"
    return [
        *rows,
        ("Length", length),
        ("FLOPs", flops),
        ("Rate", f"{curve} peak {max(rates):.3g}, last {rates[-1]:.3g}"),
    ]


def _data(plan: Mapping[str, Any], verbose: bool) -> list[tuple[str, str]]:
    data, mixture = plan["data"], plan["mixture"]
    rows = [
        ("Data", "none read" if data is None else f"{data.get('rows', 0):,} rows, {data.get('epochs', 0):.3g} epochs")
    ]
    if mixture:
        starts = ", ".join(f"{stage['first_step']:,}" for stage in mixture["stages"])
        rows.append(("Mixture", f"blocks of {mixture['block_rows']:,} rows; stages begin after step {starts}"))
        largest = sorted(mixture["components"].items(), key=lambda item: -item[1]["tokens"])
        for name, figures in largest if verbose else largest[:_FEW]:
            counts = ", then ".join(str(stage["rows_per_block"][name]) for stage in mixture["stages"])
            epochs = f", {figures['epochs']:.3g} epochs" if "epochs" in figures else ""
            rows.append((f"  {name}", f"{counts} rows a block; {figures['tokens']:,} tokens{epochs}"))
        rows.append(("", f"and {len(largest) - _FEW} more" * (len(largest) > _FEW and not verbose)))
    return rows


def _machine(plan: Mapping[str, Any]) -> list[tuple[str, str]]:
    hardware, peak = plan["hardware"], _bytes(plan["peak_memory_mb"] * 2**20)
    grid = " x ".join(f"{axis} {size}" for axis, size in plan["grid"].items() if size > 1)
    pipeline = f"{plan['schedule']}, idle {plan['idle_share']:.1%}; layers {brief(plan['layers_per_stage'])}"
    micro = f"{plan['microbatches']} of {_count(plan['micro_rows'], 'row')} on a rank"
    micro += f", {plan['workers']} at a time" * (plan["workers"] > 1) + f"; recompute {plan['recompute']}"
    disk = f"{_bytes(plan['disk_bytes'])} at most; a checkpoint is {_bytes(plan['checkpoint_bytes'])}"
    time = "add --time to measure it here"
    if "seconds" in plan:
        time = f"{timedelta(seconds=round(plan['seconds']))}, from a few steps timed here"
    elif plan["hours"] is not None:
        time = f"{plan['hours']:,.{1 if plan['hours'] >= 1 else 3}f} hours at a nominal MFU of {plan['mfu']:.1%}"
    return [
        ("Hardware", f"{hardware['ranks']} x {hardware['name']}" + f": {grid}" * bool(grid)),
        ("Pipeline", pipeline if plan["schedule"] else ""),
        ("Microbatches", micro),
        (
            "Memory",
            f"{peak} of {_bytes(hardware['memory_mb'] * 2**20)} a rank: {'fits' if plan['fits'] else 'DOES NOT FIT'}",
        ),
        ("", _parts(plan["memory_bytes"])),
        ("Sent a step", _parts(plan["bytes_sent_by_axis"])),
        ("Disk", disk),
        ("Time", time),
    ]


def _tensor(name: str, tensor: Mapping[str, Any]) -> list[str]:
    split = f"split over {' and '.join(tensor['split_over'])}" if tensor["split_over"] else "whole"
    return [name, "x".join(map(str, tensor["shape"])), f"stage {brief(tensor['stages'])}", split]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _parts(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {_bytes(amount)}" for name, amount in amounts.items() if amount)


def _bytes(amount: float) -> str:
    power = min(4, max(1, (int(amount).bit_length() - 1) // 10))
    return f"{amount / 1024**power:,.1f} {' KMGT'[power]}iB"
