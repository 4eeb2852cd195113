"""How a run was started: the command, the software and the hardware."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from treadle import __version__, collectives
from treadle.job import Job
from treadle.ops import device as devices
from treadle.run.forking import parent_record
from treadle.run.record import definition
from treadle.settings.migration import SETTINGS_VERSION
from treadle.storage.hub import hub_model

_PACKAGES = ("torch", "numpy", "tokenizers", "safetensors")
_OPTIONAL_LIBRARIES = (
    "transformers",
    "jinja2",
    "bitsandbytes",
    "triton",
    "flash_attn",
    "fla",
    "causal_conv1d",
    "mamba_ssm",
)
"""They run some models or render their templates, and are recorded if the job has imported them."""


def make_record(job: Job, given: Iterable[str], checkpoints: str | None) -> dict[str, Any]:
    device = devices.choose(job.settings.device)
    versions = {"treadle": __version__}  # in a checkout, the metadata stays as it was when it was installed
    versions |= {package: importlib.metadata.version(package) for package in _PACKAGES}
    for name in _OPTIONAL_LIBRARIES:
        if sys.modules.get(name) is not None:
            versions[name] = str(getattr(sys.modules[name], "__version__", "unknown"))
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    return {
        "format_version": SETTINGS_VERSION,
        "command": json.loads(os.environ.get("TREADLE_COMMAND", "null")) or sys.argv,
        "versions": {"python": platform.python_version()} | versions,
        "source": _source(),
        "hardware": {"device": devices.describe(device), "ranks": collectives.ranks(), "cores": os.cpu_count()},
        "fingerprints": dict(job.fingerprints),
        "data": dict(job.facts),
        "hub_model": hub_model(job.settings.init),
        "checkpoints": checkpoints,
        "parent": parent_record(job),
        "given": sorted(given),
        "definition": definition(job),
    }


def _source() -> dict[str, str] | None:
    """treadle's own revision and local changes, if it runs from a checkout."""
    package = Path(__file__).resolve().parents[1]
    if package.parent.name != "src" or not (package.parents[1] / ".git").exists():
        return None

    def git(*words: str) -> str:
        done = subprocess.run(["git", *words], cwd=package, capture_output=True, check=True)
        return done.stdout.decode(errors="replace")

    try:
        revision = git("rev-parse", "HEAD").strip()
        return {"revision": revision, "diff": git("--no-optional-locks", "diff", "HEAD", "--", ".")}
    except (OSError, subprocess.CalledProcessError):
        return None
