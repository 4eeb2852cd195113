"""record.json: what defines a run. Reading it needs no torch."""

import json
import re
from typing import TYPE_CHECKING, Any

from treadle.settings.migration import SETTINGS_VERSION, upgrade
from treadle.settings.values import flatten
from treadle.storage.files import check_format, read_json

if TYPE_CHECKING:
    from treadle.job import Job

RECORD = "record.json"
BY_CONTENT = " (by content)"
"""Ends the key of a fingerprint in a definition."""
REDACTED = "***"
_SECRET = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}"  # a Hub token
    r"|(?<=://)[^/\s@\"\\]+(?=@)"  # a URL's user and password
    r"|(?<=[?&])[\w-]+=[^&\s\"\\]+"  # a URL's query
)


def redact(text: str) -> str:
    return _SECRET.sub(REDACTED, text)


def definition(job: "Job") -> dict[str, Any]:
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
