"""Reading run folders, finished or not, without torch."""

import functools
import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.run.metrics import FILE, read_metrics
from treadle.run.record import read_record
from treadle.storage.files import check_format, read_json, read_text

NEWEST_FORMAT = 1
SPEED_STEPS = 100
SEEDS = ("seed", "data_seed")
_ALSO_COMPARED = ("precision", "ranks", "layout", "micro_rows", "recompute", "compile", "eval_rows")
"""These do not define a run, but they change its time or its score."""


class LoggedRun:
    """What a run has written about itself so far."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.record = read_record(path / "record.json")
        self.summary: dict[str, Any] = {}
        if (path / "summary.json").exists():
            self.summary = _read_summary(path / "summary.json")
        self.config = _read_config(path / "config.toml")
        self.status: str = self.summary.get("status", "in progress")
        self.result: dict[str, Any] = self.summary.get("eval") or {}
        self.fingerprints: dict[str, str] = self.record.get("fingerprints", {})

    @functools.cached_property
    def metrics(self) -> list[dict[str, Any]]:
        try:
            return read_metrics(self.path)
        except json.JSONDecodeError as error:
            raise InputError(f"{self.path / FILE}: a line is not JSON: {error.doc[:40]!r}. Delete it.") from error

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """All that can change the run's result or its speed. Data and tokenizer stand as short hashes."""
        settings = {}
        for key, value in self.record.get("definition", {}).items():
            settings[key] = value[:8] if key.endswith("(by content)") else value
        for key, value in self.config.items():
            section = key.partition(".")[0]
            if section in _ALSO_COMPARED:
                settings[key] = value
        settings["hardware"] = self.record.get("hardware", {}).get("device")
        return settings

    @property
    def settings_without_seeds(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key not in SEEDS}

    @property
    def group_key(self) -> str:
        """Equal for runs that differ only in their seeds."""
        return repr(sorted(self.settings_without_seeds.items()))

    @functools.cached_property
    def scores(self) -> dict[str, Any]:
        """The final held-out figures: loss, SOURCE/loss, TAG/macro_bpb and so on."""
        parts = self.result.get("sources", {}) | self.result.get("tags", {})
        return self.result | _flatten(parts, separator="/")

    @property
    def budget(self) -> float:
        """Training FLOPs without the head."""
        return self.summary.get("budget") or self.summary["flops"]

    @property
    def speed(self) -> float:
        """Tokens a second over about the last hundred steps. The first step never counts."""
        lines = [line for line in self.metrics if "train_seconds" in line]
        if len(lines) < 2:
            return self.summary["tokens_per_s"]
        *earlier, last = lines
        wanted_step = last["step"] - SPEED_STEPS
        first = min(earlier, key=lambda line: abs(wanted_step - line["step"]))
        return (last["tokens"] - first["tokens"]) / (last["train_seconds"] - first["train_seconds"])

    def series(self, key: str, against: str = "tokens") -> tuple[list[float], list[float]]:
        """One metric (y) against another (x). An evaluation whose step was not logged gets an interpolated x."""
        x_by_step = {0: 0.0}
        for line in self.metrics:
            if line.get(against) is not None:
                x_by_step[line["step"]] = line[against]
        last_step = max(x_by_step)
        y_by_step = {}
        for line in self.metrics:
            if isinstance(line.get(key), int | float) and line["step"] <= last_step:
                y_by_step[line["step"]] = line[key]
        x = np.interp(list(y_by_step), list(x_by_step), list(x_by_step.values()))
        return x.tolist(), list(y_by_step.values())


def is_run(path: str | Path) -> bool:
    return Path(path, "record.json").is_file()


def find_runs(paths: Sequence[str | Path], baselines: Sequence[str] = ()) -> list[LoggedRun]:
    """Each path is a run, or a folder of runs such as a sweep's. Names leave out the folders that all share."""
    if not paths:
        raise InputError("No run is named. Give run folders, or the folder of a sweep, before any flag.")
    folders: list[Path] = []
    for path in [*paths, *baselines]:
        folders += [folder.resolve() for folder in _run_folders(Path(path))]
    common = os.path.commonpath([folder.parent for folder in folders])
    return [LoggedRun(folder, str(folder.relative_to(common))) for folder in dict.fromkeys(folders)]


def differing(all_settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys on which they do not all agree, in the order in which they first appear."""
    merged: dict[str, Any] = {}
    for settings in all_settings:
        merged.update(settings)
    keys = []
    for key in merged:
        first = all_settings[0].get(key)
        if any(settings.get(key) != first for settings in all_settings):
            keys.append(key)
    return keys


def _run_folders(path: Path) -> list[Path]:
    if is_run(path):
        return [path]
    folders = sorted(filter(is_run, path.glob("*")))
    if not folders:
        problem = "is not a run folder, and holds none" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give the --out of `treadle train` or `treadle sweep`.")
    return folders


def _read_summary(path: Path) -> dict[str, Any]:
    contents = read_json(path)
    check_format(contents, NEWEST_FORMAT, path)
    return contents


def _read_config(path: Path) -> dict[str, Any]:
    # As plain values, not as settings: the recipe may be the user's own.
    try:
        return _flatten(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}. Mend that line.") from error


def _flatten(table: Mapping[str, Any], prefix: str = "", separator: str = ".") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flatten(value, prefix + key + separator, separator)
        else:
            flat[prefix + key] = value
    return flat
