"""A grid of ordinary runs: from `--vary` to each run's name and settings."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from treadle.errors import SettingsError
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import Amount, checked, convert, flag, flatten

BUDGET = "flops"
"""Not a setting, but it can be varied like one: it fixes each run's steps."""
LENGTHS = ("steps", "epochs", "tokens", "minutes")
NOT_VARIED = ("out", "recipe", "save", "checkpoints")
LONGEST_NAME = 200
"""File systems take 255 bytes."""


@dataclass(frozen=True)
class SweepPoint:
    name: str
    settings: Settings
    budget: float | None
    """Training FLOPs without the head, if they fix the length of the run."""


def sweep_points(base: Settings, vary: Sequence[str]) -> list[SweepPoint]:
    """Every combination. A wrong key or value is refused here, before the first run."""
    if not vary:
        raise SettingsError("A sweep needs something to vary. Add, for example, --vary seed=0,1,2.")
    if not base.save:
        raise SettingsError("A sweep keeps its runs, to resume and compare them. Leave out --no-save.")
    axes = _axes(base, vary)
    out = base.out or f"{base.run_folder}-sweep"
    points = []
    for combination in itertools.product(*axes.values()):
        typed = dict(zip(axes, combination, strict=True))
        name = _folder_name(typed)
        changes = {key: axes[key][word] for key, word in typed.items()}
        budget = changes.pop(BUDGET, None)
        changes["out"] = f"{out}/{name}"
        if base.checkpoints:
            changes["checkpoints"] = f"{base.checkpoints}/{name}"
        points.append(SweepPoint(name, override(base, changes), budget))
    return points


def _axes(base: Settings, vary: Sequence[str]) -> dict[str, dict[str, Any]]:
    axes: dict[str, dict[str, Any]] = {}
    for word in vary:
        key, values = _axis(base, word)
        if key in axes:
            raise SettingsError(f"--vary names {key} twice. List all its values at once: {key}=A,B.")
        axes[key] = values
    if BUDGET in axes:
        for key in LENGTHS:
            if key in axes:
                raise SettingsError(f"{BUDGET} and {flag(key)} both set the length of a run. Vary one.")
    return axes


def _axis(base: Settings, word: str) -> tuple[str, dict[str, Any]]:
    """A key, and its values by how they were typed."""
    key, _, listed = word.partition("=")
    key = key.strip().lower().replace("-", "_")
    typed_values = [part.strip() for part in listed.split(",")]
    if not all(typed_values) or key in NOT_VARIED:
        raise SettingsError(f"--vary {word} does not list values of a run's setting. Write it as optim.lr=0.01,0.02.")
    values = {typed: _value(base, key, typed) for typed in typed_values}
    if len({repr(value) for value in values.values()}) < len(typed_values):
        raise SettingsError(f"--vary {word} has a value twice. List each once.")
    return key, values


def _value(base: Settings, key: str, typed: str) -> Any:
    if key == BUDGET:
        return convert(typed, Amount, key)
    value: Any = typed
    if isinstance(flatten(base).get(key), tuple):
        value = typed.split()
    elif typed.lower() in ("true", "false"):
        value = typed.lower() == "true"
    return checked(base, {key: value})[key]


def _folder_name(typed: dict[str, str]) -> str:
    name = ",".join(f"{key}={quote(word, safe='')}" for key, word in typed.items())
    if len(name) <= LONGEST_NAME:
        return name
    suffix = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{name[: LONGEST_NAME - 10]}-{suffix}"
