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
from treadle.storage.files import check_format, read_json, read_text

NEWEST_FORMAT = 1
SPEED_STEPS = 100
SEEDS = ("seed", "data_seed")
_ALSO_COMPARED = ("precision", "ranks", "layout", "micro_rows", "recompute", "compile", "eval_rows")
"""These do not define a run, but they change its time or its score."""


class LoggedRun:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self.record = read_json(path / "record.json")
        self.summary = read_json(path / "summary.json") if (path / "summary.json").exists() else {}
        for file, stored in (("record.json", self.record), ("summary.json", self.summary)):
            check_format(stored, NEWEST_FORMAT, path / file)
        self.status: str = self.summary.get("status", "in progress")
        self.result: dict[str, Any] = self.summary.get("eval") or {}
        self.fingerprints: dict[str, str] = self.record.get("fingerprints", {})
        try:
            # Not through settings.load: the recipe may be the user's own.
            self.config = _flat(tomllib.loads(read_text(path / "config.toml")))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path / 'config.toml'}: not valid TOML: {error}. Mend that line.") from error

    @functools.cached_property
    def metrics(self) -> list[dict[str, Any]]:
        try:
            return read_metrics(self.path)
        except json.JSONDecodeError as error:
            raise InputError(f"{self.path / FILE}: a line is not JSON: {error.doc[:40]!r}. Delete it.") from error

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """All that can change the run's result or its speed. Data and tokenizer stand as hashes."""
        defining = self.record.get("definition", {})
        hashes = {key: value[:8] for key, value in defining.items() if key.endswith("(by content)")}
        others = {key: value for key, value in self.config.items() if key.partition(".")[0] in _ALSO_COMPARED}
        return defining | hashes | others | {"hardware": self.record.get("hardware", {}).get("device")}

    @property
    def kind(self) -> str:
        """Equal for runs that differ only in their seeds."""
        return repr(sorted(item for item in self.settings.items() if item[0] not in SEEDS))

    @functools.cached_property
    def scores(self) -> dict[str, Any]:
        """The final held-out figures: loss, SOURCE/loss, TAG/macro_bpb and so on."""
        parts = self.result.get("sources", {}) | self.result.get("tags", {})
        return self.result | _flat(parts, separator="/")

    @property
    def budget(self) -> float:
        """Training FLOPs without the head."""
        return self.summary.get("budget") or self.summary["flops"]

    @property
    def speed(self) -> float:
        """Tokens a second over the last hundred steps, from the nearest logged one. The first step never counts."""
        lines = [line for line in self.metrics if "train_seconds" in line]
        if len(lines) < 2:
            return self.summary["tokens_per_s"]
        first, last = min(lines[:-1], key=lambda line: abs(lines[-1]["step"] - SPEED_STEPS - line["step"])), lines[-1]
        return (last["tokens"] - first["tokens"]) / (last["train_seconds"] - first["train_seconds"])

    def series(self, key: str, against: str = "tokens") -> tuple[list[float], list[float]]:
        """One metric against another. An evaluation whose step was not logged is placed between its neighbours."""
        known = {0: 0.0} | {line["step"]: line[against] for line in self.metrics if line.get(against) is not None}
        points = {line["step"]: line[key] for line in self.metrics if isinstance(line.get(key), int | float)}
        points = {step: value for step, value in points.items() if step <= max(known)}
        return np.interp(list(points), list(known), list(known.values())).tolist(), list(points.values())


def is_run(path: str | Path) -> bool:
    return Path(path, "record.json").is_file()


def find_runs(paths: Sequence[str | Path], baselines: Sequence[str] = ()) -> list[LoggedRun]:
    """Each path is a run, or a folder of runs such as a sweep's. Names leave out the folders that all share."""
    if not paths:
        raise InputError("No run is named. Give run folders, or the folder of a sweep, before any flag.")
    found: list[Path] = []
    for path in map(Path, [*paths, *baselines]):
        runs = [path] if is_run(path) else sorted(filter(is_run, path.glob("*")))
        if not runs:
            problem = "is not a run folder, and holds none" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Give the --out of `treadle train` or `treadle sweep`.")
        found += [run.resolve() for run in runs]
    common = os.path.commonpath([path.parent for path in found])
    return [LoggedRun(path, str(path.relative_to(common))) for path in dict.fromkeys(found)]


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    return [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]


def brief(value: object) -> str:
    """A setting or a figure, for a table."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list | tuple):
        return " ".join(map(brief, value)) or "-"
    return "-" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _flat(table: Mapping[str, Any], prefix: str = "", separator: str = ".") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flat(value, prefix + key + separator, separator) if isinstance(value, dict) else {prefix + key: value}
    return flat
