"""treadle plan RECIPE [flags] [--devices 64xH100] [--json]"""

import json
import re
import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle.cli.parsing import parse_recipe
from treadle.errors import InputError, SettingsError
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import Amount, Proportion

if TYPE_CHECKING:
    from treadle.job import Job


@dataclass(frozen=True, kw_only=True)
class Options:
    devices: str | None = None
    """Plan for GPUs that are not here, such as 64xH100. Without --layout.*, the layouts that fit are ranked."""
    device_memory: Amount | None = None
    """GiB on each of --devices, for one that treadle does not know."""
    mfu: Proportion = 0.3
    """The share of the devices' peak rate on which the hours are reckoned."""
    time: bool = False
    """Time a few steps here, and say how long the run will take. This allocates the model."""
    verbose: bool = False
    """Also list each setting with its origin, and each tensor with its place."""
    json: bool = False
    """Print every figure as JSON."""


def main(words: list[str]) -> None:
    settings, options = parse_recipe("plan", words, Options)
    _check(settings, options)
    from treadle.analysis import hardware, minutes
    from treadle.analysis.plan import plan
    from treadle.analysis.plan_text import plan_text
    from treadle.recipes import registry
    from treadle.run.loggers import check_loggers

    if options.devices:
        machines = hardware.elsewhere(settings, options.devices, options.device_memory)
    else:
        machines = hardware.this_machine(settings)
        check_loggers(settings)
    if settings.minutes is not None:
        settings = minutes.choose_length(settings, settings.run_folder, registry.build)
    job, warnings = _build(settings)
    found = plan(job, machines, options.mfu)
    if settings.epochs is not None and found["data"] is None:
        warnings.append("This run's length is in epochs, so without data its steps, tokens and time mean nothing.")
    found["warnings"] += warnings
    if options.time and found["fits"]:
        pace = minutes.measure_pace(override(settings, {"steps": job.steps}), registry.build, seconds=3)
        found["seconds"] = pace.seconds(job.steps)
    if found["layouts"]:
        found["command"] = _command(words, found["layouts"][0]["flags"], machines.ranks, hardware.GPUS_A_MACHINE)
    print(json.dumps(found) if options.json else plan_text(found, options.verbose))


def _check(settings: Settings, options: Options) -> None:
    if options.devices and (options.time or settings.minutes is not None):
        raise SettingsError("--minutes and --time measure this machine, and --devices names others. Give one.")
    if options.time and settings.ranks > 1:
        raise SettingsError("--time measures one process. For several ranks use `treadle bench`.")
    if options.device_memory is not None and not options.devices:
        raise SettingsError("--device-memory would have no effect without --devices. Give both or neither.")
    if not options.mfu:
        raise SettingsError("--mfu is 0. Give a share of the peak rate, such as 0.3.")


def _build(settings: Settings) -> tuple["Job", list[str]]:
    """Only what the user named is downloaded. If the data needs the preset's tokenizer, it stays unread."""
    from huggingface_hub import constants

    from treadle.analysis.minutes import without_data
    from treadle.recipes import registry

    offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = offline or not (settings.init or settings.tokenizer)
    try:
        return registry.build(settings), []
    except InputError as error:
        if settings.init or settings.tokenizer or "LocalEntryNotFound" not in type(error.__cause__).__name__:
            raise
        job = registry.build(without_data(settings))
        return job, [
            "The data was not read: the recipe's tokenizer is not here. To fetch it, name it with --tokenizer."
        ]
    finally:
        constants.HF_HUB_OFFLINE = offline


def _command(words: list[str], layout: list[str], ranks: int, a_machine: int) -> str:
    """The user's own words, without the flags that only `plan` has."""
    kept, own = [], False
    for word in words:
        if word.startswith("--"):
            own = bool(re.fullmatch(r"--(no-)?(devices|device.memory|mfu|time|verbose|json|ranks)(=.*)?", word))
        kept += [word] * (not own)
    if ranks <= a_machine:
        return shlex.join(["treadle", "train", *kept, *["--ranks", str(ranks)] * (ranks > 1), *layout])
    each = max(n for n in range(1, a_machine + 1) if ranks % n == 0)
    start = f"torchrun --nnodes {ranks // each} --nproc-per-node {each} --rdzv-backend c10d --rdzv-endpoint HOST:29500"
    return f"{start} -m treadle train {shlex.join([*kept, *layout])}"
