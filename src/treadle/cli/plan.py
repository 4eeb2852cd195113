"""treadle plan RECIPE [flags] [--devices 64xH100] [--json]"""

import re
from dataclasses import dataclass

from treadle.cli.parsing import parse_recipe
from treadle.settings.values import Amount, Proportion
from treadle.storage.files import to_json
from treadle.terminal import show

_NOT_FOR_TRAIN = re.compile(r"--(no-)?(devices|device.memory|mfu|time|verbose|json|ranks)(=.*)?")
"""This command's own flags, and --ranks, which --devices decides."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Show what training would do, without doing it: the model's size, the learning rates, the memory and the time."""

    devices: str | None = None
    """Plan for other hardware, such as 1xRTX3060, M3-Max-64GB or 64xH100. The parallel layouts that fit are ranked.
    Default: this machine."""
    device_memory: Amount | None = None
    """GiB of memory on each of --devices, if treadle does not know it."""
    mfu: Proportion = 0.3
    """The model FLOPs utilisation that the time estimate assumes."""
    time: bool = False
    """Estimate the run's duration by timing a few steps here. This allocates the model."""
    verbose: bool = False
    """Also list every setting and every tensor. They are shown with where each value came from, and how each tensor is
    split."""
    json: bool = False
    """Print the full plan as JSON."""


def main(words: list[str]) -> None:
    settings, options = parse_recipe("plan", words, Options)
    from treadle import studies
    from treadle.analysis.plan_text import plan_text
    from treadle.analysis.planning import train_command

    plan = studies.plan(
        settings, devices=options.devices, device_memory=options.device_memory, mfu=options.mfu, time=options.time
    )
    if plan["layouts"]:
        best = plan["layouts"][0]
        flags = list(best["flags"])
        if plan["hardware"]["device"] == "mps" and settings.device is None:  # a Mac's GPU is used only on request
            flags += ["--device", "mps"]
        plan["command"] = train_command(_words_for_train(words), flags, plan["hardware"]["ranks"])
    show(to_json(plan) if options.json else plan_text(plan, options.verbose))


def _words_for_train(words: list[str]) -> list[str]:
    kept = []
    dropping = False
    for word in words:
        if word.startswith("--"):  # other words are values, and go with the flag before them
            dropping = _NOT_FOR_TRAIN.fullmatch(word) is not None
        if not dropping:
            kept.append(word)
    return kept
