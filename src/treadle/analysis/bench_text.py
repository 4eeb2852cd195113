"""A benchmark's figures, to be read at a glance."""

from collections.abc import Mapping
from typing import Any


def bench_text(result: Mapping[str, Any]) -> str:
    settings = result["settings"]
    parameters = f"{result['parameter_dtype']} parameters"
    if result["parameter_dtype"] == "bfloat16":
        parameters += " (training keeps float32)"
    source = "the data" if settings["data"] else "distinct seeded tokens"
    microbatches = f"{result['microbatches']} of {result['micro_rows']} sequences on each rank"
    compiling = f"{result['compile_seconds']:.2f} s more in compiling and warming up"
    rows = {
        "Model": f"{settings['recipe']}, {result['parameters']:,} parameters, {result['optimizer']}",
        "Precision": f"{parameters}, {result['compute_dtype']} compute",
        "Batch": f"{settings['batch_rows']} sequences of {settings['seq_len']} tokens from {source}",
        "Layout": f"{result['layout']} on {result['device']}",
        "Microbatches": f"{microbatches}; activation checkpointing: {result['recompute']}",
        "Set-up": f"{result['setup_seconds']:.2f} s, then {compiling}",
    }
    for step in result["steps"]:
        text = f"{step['seconds']:.3f} s, loss {step['loss']:.4f}"
        if step["warmup"]:
            text += " (warm-up)"
        rows[f"Step {step['step']}"] = text
    rows["Step time"] = f"{result['median_step_seconds']:.3f} s median, {result['mean_step_seconds']:.3f} s mean"
    rows["Tokens/s"] = f"{result['tokens_per_s']:,.0f} median, {result['mean_tokens_per_s']:,.0f} mean"
    if result["mfu"]:
        nominal = f"{result['mfu']:.2%} nominal (mean {result['mean_mfu']:.2%})"
        rows["MFU"] = f"{nominal}, {result['mfu_attended']:.2%} attended"
    else:
        rows["MFU"] = "unknown for this device; give --peak-flops"
    peaks = ", ".join(f"{peak:,.0f}" for peak in result["peak_memory_mb"])
    rows["Peak memory"] = f"{peaks} MB, by rank"
    return "\n".join(f"{label:14}{text}" for label, text in rows.items())
