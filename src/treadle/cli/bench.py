"""treadle bench RECIPE [flags] [--json]"""

import json
from dataclasses import dataclass
from typing import Any

from treadle.cli.parsing import parse_recipe
from treadle.errors import SettingsError
from treadle.settings.override import override
from treadle.settings.values import Count

STEPS = 4


@dataclass(frozen=True, kw_only=True)
class Options:
    warmup: Count = 1
    """Steps to leave out of the rates. --steps counts them too, and is 4 unless it is typed."""
    bf16_parameters: bool = False
    """Hold parameters and optimizer state in bf16, to compare with benchmarks that do. Training never does."""
    json: bool = False
    """Print every figure and setting as JSON."""


def main(words: list[str]) -> None:
    settings, options = parse_recipe("bench", words, Options)
    # A file's length is that of a whole run, which nobody wants to wait for here.
    typed = any(word.partition("=")[0] == "--steps" for word in words)
    steps = settings.steps if typed and settings.steps else STEPS
    if steps <= options.warmup:
        raise SettingsError(f"--warmup {options.warmup} leaves none of {steps} steps to time. Raise --steps.")
    if options.bf16_parameters and settings.precision == "fp32":
        raise SettingsError("--bf16-parameters computes in bf16. Leave out --precision fp32.")
    if options.bf16_parameters:
        settings = override(settings, {"precision": "bf16"})
    if settings.minutes is not None:
        settings = override(settings, {"steps": steps})
    from treadle import collectives
    from treadle.analysis.bench import bench, narrow_parameters
    from treadle.parallel import launch
    from treadle.parallel.choose import check_job
    from treadle.recipes import registry

    job = registry.build(settings)
    if job.steps < steps:
        raise SettingsError(f"This run has only {job.steps} steps. Say how many to time with --steps.")
    if options.bf16_parameters:
        narrow_parameters(job)
    if launch.needs_launcher(settings):
        check_job(job)  # refuses before any process starts
        own = [f"--warmup={options.warmup}", *[f"--steps={steps}"] * typed]
        switches = {"--bf16-parameters": options.bf16_parameters, "--json": options.json}
        return launch.launch(settings, "bench", *own, *(flag for flag, on in switches.items() if on))
    launch.join(settings)
    result = bench(job, steps, options.warmup)
    if collectives.rank() == 0:
        print(json.dumps(result) if options.json else _table(result))


def _table(r: dict[str, Any]) -> str:
    s, narrow = r["settings"], r["parameter_dtype"] == "bfloat16"
    rows = "the data" if s["data"] else "distinct seeded tokens"
    mfu = r["mfu"] and f"{r['mfu']:.2%} nominal (mean {r['mean_mfu']:.2%}), {r['mfu_attended']:.2%} attended"
    facts = {
        "Model": f"{s['recipe']}, {r['parameters']:,} parameters, {r['optimizer']}",
        "Precision": f"{r['parameter_dtype']} parameters{' (training keeps float32)' * narrow}, "
        f"{r['compute_dtype']} compute",
        "Batch": f"{s['batch_rows']} rows of {s['seq_len']} from {rows}",
        "Layout": f"{r['layout']} on {r['device']}",
        "Microbatches": f"{r['microbatches']} of {r['micro_rows']} rows a rank, recompute {r['recompute']}",
        "Set-up": f"{r['setup_seconds']:.2f} s, then {r['compile_seconds']:.2f} s more in compiling and warming up",
        **{
            f"Step {step['step']}": f"{step['seconds']:.3f} s, loss {step['loss']:.4f}{' (warm-up)' * step['warmup']}"
            for step in r["steps"]
        },
        "Step time": f"{r['median_step_seconds']:.3f} s median, {r['mean_step_seconds']:.3f} s mean",
        "Tokens/s": f"{r['tokens_per_s']:,.0f} median, {r['mean_tokens_per_s']:,.0f} mean",
        "MFU": mfu or "unknown for this device; give --peak-flops",
        "Peak memory": f"{', '.join(f'{peak:,.0f}' for peak in r['peak_memory_mb'])} MB, by rank",
    }
    return "\n".join(f"{name:14}{fact}" for name, fact in facts.items())
