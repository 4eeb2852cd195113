"""Reading run folders, finished or not, without torch."""

import functools
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.analysis.curves import Curves
from treadle.errors import InputError
from treadle.run.liveness import running_or_dead
from treadle.run.record import RECORD, read_record, read_summary
from treadle.storage.files import read_text

SPEED_STEPS = 100
SPEED_STRETCHES = 5
SEEDS = ("seed", "data_seed")
_ALSO_COMPARED = ("precision", "ranks", "layout", "micro_rows", "recompute", "compile", "eval_rows")
"""These do not define a run, but they change its time or its score."""


class LoggedRun:
    """What a run has written about itself so far."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.record = read_record(path / RECORD)
        self.summary = read_summary(path)
        self.config = _read_config(path / "config.toml")
        self.status: str = self.summary.get("status") or running_or_dead(path)
        self.result: dict[str, Any] = self.summary.get("eval") or {}
        self.fingerprints: dict[str, str] = self.record.get("fingerprints", {})

    @functools.cached_property
    def curves(self) -> Curves:
        return Curves(self.path)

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
        if "recipe_file" in self.record:  # it stands where the recipe's name does on the command line
            settings["recipe"] = self.record["recipe_file"]
        parent = self.record.get("parent")
        if parent is not None:
            del settings["fork (by content)"]
            settings["from"] = f"{Path(parent['run'] or parent['checkpoint']).name} at step {parent['step']}"
        settings["hardware"] = self.record.get("hardware", {}).get("device")
        return settings

    @property
    def settings_without_seeds(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key not in SEEDS}

    @functools.cached_property
    def scores(self) -> dict[str, Any]:
        """The final held-out figures: loss, SOURCE/loss, TAG/macro_bpb, task/NAME/accuracy and so on."""
        parts = self.result.get("sources", {}) | self.result.get("tags", {})
        for name, figures in (self.summary.get("evaluations") or {}).items():
            if name.startswith("task/"):
                parts[name] = figures
        return self.result | _flatten(parts, separator="/")

    @property
    def budget(self) -> float:
        """Training FLOPs without the head."""
        return self.summary.get("budget") or self.summary["flops"]

    @property
    def speed(self) -> float:
        """Tokens a second over about the last hundred steps. The first step never counts."""
        tokens, seconds = self._recent_progress()
        if len(tokens) < 2:
            return self.summary["tokens_per_s"]
        return float((tokens[-1] - tokens[0]) / (seconds[-1] - seconds[0]))

    @property
    def recent_speeds(self) -> list[float]:
        """The same for each of a few stretches of those steps."""
        tokens, seconds = self._recent_progress()
        edges = np.linspace(0, len(tokens) - 1, min(len(tokens), SPEED_STRETCHES + 1)).round().astype(int)
        speeds = np.diff(tokens[edges]) / np.diff(seconds[edges])
        return speeds[speeds > 0].tolist()

    def _recent_progress(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and the seconds so far, at each logged step of about the last hundred."""
        steps, seconds = self.curves["train_seconds"]
        first = 0
        if len(steps) > 1:
            wanted_step = int(steps[-1]) - SPEED_STEPS
            first = int(np.abs(steps[:-1].astype(int) - wanted_step).argmin())
        tokens = self.curves["tokens"]
        return tokens.values[np.searchsorted(tokens.steps, steps[first:])], seconds[first:]


def is_run(path: str | Path) -> bool:
    return Path(path, RECORD).is_file()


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
