"""One part of the check, in this process: parts.py PART DEVICE FOLDER. Its results go to FOLDER/results.jsonl."""

import importlib.metadata
import importlib.util
import json
import platform
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import SkipTest

import family_checks
import speed
import torch

from treadle.ops import device as devices


def machine(device: str) -> dict:
    chosen = devices.choose(device)
    packages = [name for name in ("torch", "triton", "transformers") if importlib.util.find_spec(name)]
    card = devices.card(chosen)
    return {
        "device": devices.describe(chosen),
        "card": None if card is None else card._asdict(),
        "gpus": torch.cuda.device_count(),
        "memory_gib": round(devices.total_memory(chosen) / 2**30, 1),
        "cuda": torch.version.cuda,
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": {name: importlib.metadata.version(name) for name in packages},
    }


def checks_of(part: str, device: str, folder: Path) -> dict[str, Callable[[], dict]]:
    if part == "machine":
        return {"device": partial(machine, device)}
    if part.startswith("bench-"):
        return {"speed": partial(speed.BENCHMARKS[part], device, folder)}
    if part == "ranks":
        return {"two sharded ranks": partial(family_checks.two_ranks, device, folder)}
    if "+" not in part:
        return family_checks.Family(part, device, folder).checks()
    checks = {}
    for recipe in part.split("+"):
        of_recipe = family_checks.PostTraining(recipe, device, folder / recipe).checks()
        checks |= {f"{recipe} {name}": check for name, check in of_recipe.items()}
    return checks


def outcome(check: Callable[[], dict]) -> dict:
    try:
        return {"status": "pass", "figures": check()}
    except SkipTest as reason:
        return {"status": "skip", "error": str(reason)}
    except Exception:
        return {"status": "fail", "error": traceback.format_exc()[-3000:]}


def main(part: str, device: str, folder: Path) -> None:
    needs_transformers = part in ("transformers", "bench-transformers")
    if needs_transformers and importlib.util.find_spec("transformers") is None:
        checks = {"all": partial(family_checks.skip, "transformers is not installed")}
    else:
        checks = checks_of(part, device, folder)
    for name, check in checks.items():
        started = time.perf_counter()
        result = {"name": name} | outcome(check)
        result["seconds"] = round(time.perf_counter() - started, 1)
        with (folder / "results.jsonl").open("a") as file:
            file.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
