"""treadle bench RECIPE [flags] [--json]"""

import json
from dataclasses import dataclass

from treadle.analysis.bench_text import bench_text
from treadle.cli.parsing import parse_recipe
from treadle.errors import SettingsError
from treadle.settings.override import override
from treadle.settings.values import Count

DEFAULT_STEPS = 4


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
    steps_typed = any(word.partition("=")[0] == "--steps" for word in words)
    steps = DEFAULT_STEPS
    if steps_typed and settings.steps:
        steps = settings.steps
    if steps <= options.warmup:
        raise SettingsError(f"--warmup {options.warmup} leaves none of {steps} steps to time. Raise --steps.")
    if options.bf16_parameters:
        if settings.precision == "fp32":
            raise SettingsError("--bf16-parameters computes in bf16. Leave out --precision fp32.")
        settings = override(settings, {"precision": "bf16"})
    from treadle import collectives
    from treadle.analysis.bench import bench, job_to_bench
    from treadle.parallel import launch
    from treadle.parallel.choose import check_job
    from treadle.recipes import registry

    job = job_to_bench(settings, registry.build, steps, options.bf16_parameters)
    if launch.needs_launcher(settings):
        check_job(job)
        launch.launch(settings, "bench", *_flags_for_ranks(options, steps if steps_typed else None))
        return
    launch.join(settings)
    result = bench(job, steps, options.warmup)
    if collectives.rank() == 0:
        print(json.dumps(result) if options.json else bench_text(result))


def _flags_for_ranks(options: Options, typed_steps: int | None) -> list[str]:
    """The ranks get the settings in a file, and this command's own flags as words."""
    flags = [f"--warmup={options.warmup}"]
    if typed_steps is not None:
        flags.append(f"--steps={typed_steps}")
    if options.bf16_parameters:
        flags.append("--bf16-parameters")
    if options.json:
        flags.append("--json")
    return flags
