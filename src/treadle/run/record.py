"""record.json: what defines a run, and how it was started."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from treadle import collectives
from treadle.job import Job
from treadle.ops import device as devices
from treadle.settings.migration import SETTINGS_VERSION, upgrade
from treadle.settings.values import flatten
from treadle.storage.files import check_format, read_json

RECORD = "record.json"
BY_CONTENT = " (by content)"
"""Ends the key of a fingerprint in a definition."""
REDACTED = "***"
_PACKAGES = ("treadle", "torch", "numpy", "tokenizers", "safetensors")
_SECRET = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}"  # a Hub token
    r"|(?<=://)[^/\s@\"\\]+(?=@)"  # a URL's user and password
    r"|(?<=[?&])[\w-]+=[^&\s\"\\]+"  # a URL's query
)


def redact(text: str) -> str:
    return _SECRET.sub(REDACTED, text)


def definition(job: Job) -> dict[str, Any]:
    """All that decides the weights: not the layout, the paths or the logging."""
    settings = {key: value for key, value in flatten(job.settings).items() if job.settings.defines_run(key)}
    contents = {key + BY_CONTENT: value for key, value in job.fingerprints.items()}
    return json.loads(redact(json.dumps(settings | contents)))


def read_record(file: Any) -> dict[str, Any]:
    """Of a local or remote file, with its definition brought up to date."""
    record = read_json(file)
    check_format(record, SETTINGS_VERSION, file)
    upgraded = upgrade(record.get("definition", {}), record.get("format_version", 1))
    return record | {"definition": json.loads(json.dumps(upgraded))}


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A line for each key in which two definitions differ."""
    lines = []
    for key in before | now:
        if before.get(key) != now.get(key):
            lines.append(f"  {key}: {_brief(before.get(key))} -> {_brief(now.get(key))}")
    return lines


def _brief(value: object) -> str:
    is_hash = isinstance(value, str) and re.fullmatch("[0-9a-f]{32,}", value)
    return str(value)[:12] if is_hash else json.dumps(value)


def make_record(job: Job, given: Iterable[str], checkpoints: str | None) -> dict[str, Any]:
    device = devices.choose(job.settings.device)
    versions = {package: importlib.metadata.version(package) for package in _PACKAGES}
    return {
        "format_version": SETTINGS_VERSION,
        "command": json.loads(os.environ.get("TREADLE_COMMAND", "null")) or sys.argv,
        "versions": {"python": platform.python_version()} | versions,
        "source": _source(),
        "hardware": {"device": devices.describe(device), "ranks": collectives.ranks(), "cores": os.cpu_count()},
        "fingerprints": dict(job.fingerprints),
        "data": dict(job.facts),
        "checkpoints": checkpoints,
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
