"""From settings to a plan: choose the hardware, build the job without surprise downloads, and time it if asked."""

import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from huggingface_hub import constants as hub_constants
from huggingface_hub.errors import LocalEntryNotFoundError

from treadle.analysis.hardware import GPUS_A_MACHINE, Hardware, elsewhere, this_machine
from treadle.analysis.least_change import least_change
from treadle.analysis.minutes import choose_length, measure_pace
from treadle.analysis.plan import plan_job
from treadle.analysis.trial_jobs import Build, without_data
from treadle.errors import InputError
from treadle.job import Job
from treadle.run.loggers import check_loggers
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.tuning import TuningSettings
from treadle.storage.hub import optional_weights

TIMED_SECONDS = 3
STAND_IN_STEPS = 1000


def plan_run(
    settings: Settings,
    build: Build,
    defaults: Settings,
    *,
    devices: str | None,
    device_memory: float | None,
    mfu: float,
    timed: bool,
) -> dict[str, Any]:
    """What `treadle plan --json` prints. `defaults` are the settings of the preset."""
    if devices:
        hardware = elsewhere(settings, devices, device_memory)
    else:
        hardware = this_machine(settings)
        check_loggers(settings)
    if settings.minutes is not None:
        settings = choose_length(settings, settings.run_folder, build)

    # Other recipes take their defaults from the starting weights, and this machine will need those in any case.
    needs_only_config = (devices or isinstance(settings, TuningSettings)) and not timed
    with optional_weights() if needs_only_config else nullcontext():
        plan = _plan(settings, build, defaults, hardware, mfu)
    if timed and plan["fits"]:
        pace = measure_pace(override(settings, {"steps": plan["steps"]}), build, TIMED_SECONDS)
        plan["seconds"] = pace.seconds(plan["steps"] - plan["parent_steps"])
    return plan


def _plan(settings: Settings, build: Build, defaults: Settings, hardware: Hardware, mfu: float) -> dict[str, Any]:
    warnings = []
    in_epochs = settings.epochs is not None
    if in_epochs and isinstance(settings, TuningSettings) and not settings.has_data:
        settings = override(settings, {"steps": STAND_IN_STEPS})  # an epoch of the random rows is a million steps
    job = _build_with_named_downloads(settings, build)
    if job is None:
        job = build(without_data(settings))
        warnings.append(
            "The data was not read: the recipe's tokenizer is not here. To fetch it, name it with --tokenizer."
        )
    plan = plan_job(job, hardware, mfu, defaults)
    if in_epochs and plan["data"] is None:
        warnings.append("This run's length is in epochs, so without data its steps, tokens and time mean nothing.")
    if settings.init and not job.weights:
        warnings.append(
            f"This plan is from the configuration of {settings.init} alone. Weights change neither the sizes nor "
            "the memory, but they can change the default learning rates."
        )
    plan["warnings"] += warnings
    plan["least_change"] = None if plan["fits"] else least_change(settings, job, build, hardware)
    return plan


def _build_with_named_downloads(settings: Settings, build: Build) -> Job | None:
    """Only what the user named is downloaded. None if the data needs the preset's tokenizer, and that is not here."""
    if settings.init or settings.tokenizer:
        return build(settings)
    was_offline = hub_constants.HF_HUB_OFFLINE
    hub_constants.HF_HUB_OFFLINE = True
    try:
        return build(settings)
    except InputError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            return None
        raise
    finally:
        hub_constants.HF_HUB_OFFLINE = was_offline


def train_command(words: Sequence[str], layout_flags: Sequence[str], ranks: int) -> str:
    """The shell command that trains under a layout. `words` are the recipe and its flags."""
    if ranks == 1:
        return shlex.join(["treadle", "train", *words, *layout_flags])
    if ranks <= GPUS_A_MACHINE:
        return shlex.join(["treadle", "train", *words, "--ranks", str(ranks), *layout_flags])
    ranks_a_machine = max(n for n in range(1, GPUS_A_MACHINE + 1) if ranks % n == 0)
    return (
        f"torchrun --nnodes {ranks // ranks_a_machine} --nproc-per-node {ranks_a_machine} "
        f"--rdzv-backend c10d --rdzv-endpoint HOST:29500 -m treadle train {shlex.join([*words, *layout_flags])}"
    )
