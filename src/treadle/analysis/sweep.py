"""A grid of ordinary runs: from `--vary` and `--pair` to each run's name and settings."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from treadle.errors import SettingsError
from treadle.redaction import without_secrets
from treadle.settings.foreign import refuse_foreign
from treadle.settings.override import LENGTHS, override
from treadle.settings.run import Settings
from treadle.settings.values import Amount, checked, convert, flag, flatten

BUDGET = "flops"
"""Not a setting, but it can be varied like one: it fixes each run's steps."""
RECIPE = "recipe"
NOT_VARIED = ("out", "save", "checkpoints")
LONGEST_NAME = 200
"""File systems take 255 bytes."""

Values = Sequence[str] | Mapping[str, Sequence[Any]]
"""Settings and their values: as typed, ["seed=0,1"], or as {"seed": [0, 1]}."""
Choice = dict[str, Any]
"""A value for each of some keys. An axis is a list of them."""
ForRecipe = Callable[[str], tuple[Settings, set[str]]]
"""For a value of the recipe axis: its settings, and the keys that only the sweep's other recipe files have."""


@dataclass(frozen=True)
class SweepPoint:
    name: str
    settings: Settings
    budget: float | None
    """Training FLOPs without the head, if they fix the length of the run."""


def sweep_axes(vary: Values, pair: Sequence[Values]) -> list[list[Choice]]:
    """Each setting of `vary` is an axis. The settings of one `pair` move together, as one axis."""
    columns = [[column] for column in _columns(vary)]
    for values in pair:
        paired = _columns(values)
        if len(paired) < 2 or len({len(listed) for _, listed in paired}) > 1:
            counts = ", ".join(f"{key} has {len(listed)}" for key, listed in paired)
            raise SettingsError(f"--pair takes two or more settings with equally many values, and here {counts}.")
        columns.append(paired)
    if not columns:
        raise SettingsError("A sweep needs something to vary. Add, for example, --vary seed=0,1,2.")
    _check_keys([key for axis in columns for key, _ in axis])

    axes = []
    for axis in columns:
        keys, value_lists = zip(*axis, strict=True)
        axes.append([dict(zip(keys, values, strict=True)) for values in zip(*value_lists, strict=True)])
    return axes


def _columns(values: Values) -> list[tuple[str, list[Any]]]:
    """Each key with the list of its values."""
    listed: list[tuple[str, Any]] = []
    if isinstance(values, Mapping):
        listed += values.items()
    else:
        for word in [values] if isinstance(values, str) else values:
            key, _, typed = word.partition("=")
            listed.append((key, [part.strip() for part in typed.split(",")]))
    columns = []
    for key, items in listed:
        key = key.strip().lower().replace("-", "_")
        is_list = isinstance(items, Sequence) and not isinstance(items, str)
        if not is_list or not items or "" in items or key in NOT_VARIED:
            raise SettingsError(f"The axis {key} does not list values of a run's setting. Write optim.lr=0.01,0.02.")
        columns.append((key, list(items)))
    return columns


def _check_keys(keys: Sequence[str]) -> None:
    for key in keys:
        if keys.count(key) > 1:
            raise SettingsError(f"The sweep names {key} twice. List all its values at once: {key}=A,B.")
        if key in LENGTHS and BUDGET in keys:
            raise SettingsError(f"{BUDGET} and {flag(key)} both set the length of a run. Vary one.")


def recipes_on(axes: Sequence[Sequence[Choice]]) -> list[str]:
    return list(dict.fromkeys(str(choice[RECIPE]) for axis in axes for choice in axis if RECIPE in choice))


def sweep_points(base: Settings, axes: Sequence[Sequence[Choice]], for_recipe: ForRecipe) -> list[SweepPoint]:
    """Every combination. A wrong key or value is refused here, before the first run."""
    if not base.save:
        raise SettingsError("A sweep keeps its runs, to resume and compare them. Leave out --no-save.")
    out = base.out or f"{base.run_folder}-sweep"
    points: dict[str, SweepPoint] = {}
    names_by_values: dict[str, str] = {}
    for combination in itertools.product(*axes):
        chosen = {key: value for choice in combination for key, value in choice.items()}
        settings = base
        lacking: set[str] = set()
        if RECIPE in chosen:
            settings, lacking = for_recipe(str(chosen[RECIPE]))
        # A baseline lacks the settings that an idea adds, so it runs once for all their values.
        lacks_an_axis = bool(lacking & chosen.keys())
        chosen = {key: value for key, value in chosen.items() if key not in lacking}
        name = _folder_name({key: _as_typed(value) for key, value in chosen.items()})
        if lacks_an_axis and name in points:
            continue

        changes = {key: _value(settings, key, value) for key, value in chosen.items()}
        if repr(changes) in names_by_values:
            raise SettingsError(f"{names_by_values[repr(changes)]} and {name} are one run twice. List each value once.")
        names_by_values[repr(changes)] = name
        changes.pop(RECIPE, None)
        budget = changes.pop(BUDGET, None)
        changes["out"] = f"{out}/{name}"
        if base.checkpoints:
            changes["checkpoints"] = f"{base.checkpoints}/{name}"
        points[name] = SweepPoint(name, override(settings, changes), budget)
    return list(points.values())


def _value(settings: Settings, key: str, value: Any) -> Any:
    if key == RECIPE:
        return str(value)
    if key == BUDGET:
        return convert(value, Amount, key)
    if isinstance(value, str):
        if isinstance(flatten(settings).get(key), tuple):
            value = value.split()
        elif value.lower() in ("true", "false"):
            value = value.lower() == "true"
    refuse_foreign(settings, {key: value})
    converted = checked(settings, {key: value})
    if key not in converted:
        raise SettingsError(f"{key} is a section. Vary its keys, such as {next(iter(converted), key + '.NAME')}.")
    return converted[key]


def _as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_as_typed, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _folder_name(typed: dict[str, str]) -> str:
    """KEY=VALUE,... A name that had to lose a secret or its end gets a hash, so that it stays unique."""
    whole = ",".join(f"{key}={quote(word, safe='')}" for key, word in typed.items())
    name = ",".join(f"{key}={quote(without_secrets(word), safe='')}" for key, word in typed.items())
    if name == whole and len(name) <= LONGEST_NAME:
        return name
    suffix = hashlib.sha256(whole.encode()).hexdigest()[:8]
    return f"{name[: LONGEST_NAME - 10]}-{suffix}"
