"""treadle plan RECIPE [flags] [--devices 64xH100] [--json]"""

import json
import re
from dataclasses import dataclass

from treadle.cli.parsing import parse_recipe
from treadle.settings.values import Amount, Proportion

_NOT_FOR_TRAIN = re.compile(r"--(no-)?(devices|device.memory|mfu|time|verbose|json|ranks)(=.*)?")
"""This command's own flags, and --ranks, which --devices decides."""


@dataclass(frozen=True, kw_only=True)
class Options:
    devices: str | None = None
    """Plan for devices that are not here: 1xRTX3060, M3-Max-64GB, 64xH100. The layouts that fit are ranked."""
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
    print(json.dumps(plan) if options.json else plan_text(plan, options.verbose))


def _words_for_train(words: list[str]) -> list[str]:
    kept = []
    dropping = False
    for word in words:
        if word.startswith("--"):  # other words are values, and go with the flag before them
            dropping = _NOT_FOR_TRAIN.fullmatch(word) is not None
        if not dropping:
            kept.append(word)
    return kept
