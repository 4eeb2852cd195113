"""Reading record.json, which holds what defines a run, and summary.json. This needs no torch."""

import json
import re
from typing import TYPE_CHECKING, Any

from treadle.redaction import BLANK, values_without_secrets
from treadle.settings.migration import SETTINGS_VERSION, upgrade
from treadle.settings.values import flatten
from treadle.storage.files import check_format
from treadle.storage.remote import Folder, exists, get_json

if TYPE_CHECKING:
    from treadle.job import Job

RECORD = "record.json"
SUMMARY = "summary.json"
SUMMARY_VERSION = 1
MODEL = "model"
OWNER = "run.json"
"""Says whose checkpoints a place outside the run folder holds."""
BY_CONTENT = " (by content)"
"""Ends the key of a fingerprint in a definition."""
_NEWER_FINGERPRINTS = {key + BY_CONTENT for key in ("init", "template", "format", "code")}
"""A run of 0.1 has none of these until it is first resumed."""
_BLANKED_BY_RELEASE = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@\"\\]+(?=@)|(?<=[?&])[\w-]+=[^&\s\"\\]+")
"""0.1 blanked this much of any setting, URL or not."""


def definition(job: "Job") -> dict[str, Any]:
    """All that decides the weights: not the layout, the paths or the logging."""
    settings = {key: value for key, value in flatten(job.settings).items() if job.settings.defines_run(key)}
    contents = {key + BY_CONTENT: value for key, value in job.fingerprints.items()}
    return values_without_secrets(json.loads(json.dumps(settings | contents)))


def read_record(file: Folder) -> dict[str, Any]:
    """Of a local or remote file, with its definition brought up to date."""
    record = get_json(file)
    check_format(record, SETTINGS_VERSION, file)
    upgraded = upgrade(record.get("definition", {}), record.get("format_version", 1))
    return record | {"definition": json.loads(json.dumps(upgraded))}


def read_summary(run: Folder) -> dict[str, Any]:
    """Empty if the run has not ended."""
    file = run / SUMMARY
    if not exists(file):
        return {}
    summary = get_json(file)
    check_format(summary, SUMMARY_VERSION, file)
    return summary


def learned_tokenizer(record: dict[str, Any]) -> str | None:
    """The bpe:N that the run learned. The config.toml of 0.1 lacks it unless the user gave it."""
    name = record.get("data", {}).get("tokenizer")
    return name if isinstance(name, str) and name.startswith("bpe:") else None


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A line for each key in which two definitions differ."""
    lines = []
    for key in before | now:
        if key + BY_CONTENT in before and key + BY_CONTENT in now:
            continue  # a path, which may change
        if key in _NEWER_FINGERPRINTS and key not in before:
            continue
        if not _is_same(before.get(key), now.get(key)):
            lines.append(f"  {key}: {_brief(before.get(key))} -> {_brief(now.get(key))}")
    return lines


def by_content(definition: dict[str, Any]) -> dict[str, Any]:
    """Without the paths that a fingerprint stands for."""
    return {key: value for key, value in definition.items() if key + BY_CONTENT not in definition}


def _is_same(before: object, now: object) -> bool:
    return before == now or json.dumps(before) == _BLANKED_BY_RELEASE.sub(BLANK, json.dumps(now))


def _brief(value: object) -> str:
    is_hash = isinstance(value, str) and re.fullmatch("[0-9a-f]{32,}", value)
    return str(value)[:12] if is_hash else json.dumps(value)
