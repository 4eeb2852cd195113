"""Settings as a TOML or JSON file, such as a run's config.toml."""

import os
import re
import tomllib
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from treadle.errors import SettingsError
from treadle.settings.migration import SETTINGS_VERSION, upgrade_file
from treadle.settings.override import alternatives_of
from treadle.settings.recipe_file import PYTHON_JOB, RECIPE_FILE, recipe_file_of
from treadle.settings.run import Settings
from treadle.settings.values import flatten
from treadle.storage.files import check_format, read_json, read_text

CONFIG = "config.toml"
_CODE_KEYS = (RECIPE_FILE, PYTHON_JOB)
_RAW_NAME = "percent_encoded"
"""TOML holds only Unicode, so a path that is not UTF-8 is a table with this one key."""


def read_config(path: Path) -> dict[str, Any]:
    """The file's values, nested or dotted, for `override`. One that names no version takes today's defaults."""
    return {key: value for key, value in _read(path).items() if key not in _CODE_KEYS}


def read_code_keys(path: Path) -> dict[str, Any]:
    """The keys that are no settings, but say that the run needs code of the user's."""
    return {key: value for key, value in _read(path).items() if key in _CODE_KEYS}


def code_keys(settings: Settings, program: str | None) -> dict[str, str]:
    """What a run's config.toml and record.json say of such code. `program` is the job's."""
    keys = {}
    file = recipe_file_of(settings)
    if file is not None:
        keys[RECIPE_FILE] = file.path.name  # the run's copy
    if program is not None:
        keys[PYTHON_JOB] = program
    return keys


def is_written_by_treadle(path: Path) -> bool:
    return "format_version" in _parse(path)


def _parse(path: Path) -> dict[str, Any]:
    try:
        stored = read_json(path) if path.suffix.lower() == ".json" else tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path}: not valid TOML: {error}. Mend that line.") from error
    return {key.lower(): _decoded(value) for key, value in stored.items()}


def _read(path: Path) -> dict[str, Any]:
    values = _parse(path)
    check_format(values, SETTINGS_VERSION, path)
    version = values.pop("format_version", SETTINGS_VERSION)
    # What the upgrade adds comes first, so a value in one of the file's own tables replaces it.
    return upgrade_file(values, version)


def to_toml(settings: Settings, program: str | None = None) -> str:
    """Resolved settings as a file that repeats the whole run."""
    tables: dict[str, Any] = {"format_version": SETTINGS_VERSION, **code_keys(settings, program)}
    for key, value in _repeatable(settings).items():
        *sections, name = key.split(".")
        table = tables
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = "none" if value is None else _encoded(value)  # TOML has no null
    return tomli_w.dumps(tables)


def _encoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encoded(item) for item in value]
    if isinstance(value, str) and re.search("[\udc80-\udcff]", value):
        return {_RAW_NAME: urllib.parse.quote(os.fsencode(value))}
    return value


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_RAW_NAME}:
        return os.fsdecode(urllib.parse.unquote_to_bytes(str(value[_RAW_NAME])))
    return {key: _decoded(item) for key, item in value.items()}


def _repeatable(settings: Settings) -> Mapping[str, Any]:
    values = {}
    for key, value in flatten(settings).items():
        given = key in settings.given
        if key in ("stop_after", "minutes"):
            continue
        if value is None and len(alternatives_of(key)) > 1:
            continue  # another key says it
        if value is None and not given and not settings.defines_run(key):
            continue
        if settings.init and key.startswith("model.") and not given:
            continue  # the architecture is that of --init
        values[key] = value
    return values
