"""From a recipe's name or a file, and changes on top, to settings; and back to a file."""

import dataclasses
import importlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from treadle.errors import SettingsError, suggestion
from treadle.settings.run import Settings
from treadle.settings.values import changed, checked, flag, flatten
from treadle.storage.files import check_format, read_json, read_text

S = TypeVar("S", bound=Settings)

FORMAT_VERSION = 1
FAMILIES = ("demo", "quick", "dense", "moe", "chat", "encoder", "classifier", "writer")
"""Each has a module in settings/, with PRESETS named FAMILY or FAMILY-..., and one in recipes/, with `build`."""

_ALTERNATIVES = (
    ("steps", "epochs", "tokens", "minutes"),
    ("schedule.warmup_steps", "schedule.warmup_fraction"),
    ("schedule.decay_steps", "schedule.decay_fraction"),
)


def family_of(recipe: str) -> str:
    return recipe.partition("-")[0]


def presets(*families: str) -> dict[str, Settings]:
    modules = {family: settings_module(family) for family in families or FAMILIES}
    tables = [
        getattr(module, f"{family.upper()}_PRESETS", None) or module.PRESETS for family, module in modules.items()
    ]
    return {name: dataclasses.replace(s, recipe=name) for table in tables for name, s in table.items()}


def settings_module(family: str) -> Any:
    homes = dict.fromkeys(("demo", "quick", "dense"), "pretrain.settings")
    homes |= {"moe": "pretrain.moe_settings", "classifier": "encoder.classifier.settings"}
    return importlib.import_module("treadle.recipes." + homes.get(family, f"{family}.settings"))


def preset(name: str) -> Settings:
    if family_of(name) in FAMILIES and name in (known := presets(family_of(name))):
        return known[name]
    raise SettingsError(
        f"unknown recipe {name!r}. {suggestion(name, presets())} "
        f"Name a .toml or .json file, or one of: {', '.join(presets())}."
    )


def override(settings: S, values: Mapping[str, Any]) -> S:
    """Apply the user's choices. One way of giving a length replaces the others."""
    flat = checked(settings, values)
    given = settings.given | flat.keys()
    for keys in _ALTERNATIVES:
        chosen = [key for key in keys if flat.get(key) is not None]
        if len(chosen) > 1:
            raise SettingsError(f"{' and '.join(map(flag, chosen))} say the same thing in two ways. Give one.")
        if chosen and keys[0] == "steps" and not flat[chosen[0]]:
            raise SettingsError(f"{chosen[0]} is 0. A run needs a length above 0.")
        if chosen:
            others = set(keys) - set(chosen)
            flat |= dict.fromkeys(others)
            given -= others
    return dataclasses.replace(changed(settings, flat), given=frozenset(given))


def load(recipe: str | Path | Settings, changes: Mapping[str, Any] | None = None) -> Settings:
    """The recipe's defaults, then the file's values, then `changes`, whose keys may be dotted or nested."""
    if isinstance(recipe, Settings):
        settings = _from_object(recipe)
    elif Path(recipe).suffix.lower() in (".toml", ".json"):
        settings = _from_file(Path(recipe))
    else:
        settings = preset(str(recipe))
    return override(settings, changes or {})


def _from_object(settings: Settings) -> Settings:
    """Settings made in Python do not know what was chosen, so count whatever differs from the defaults."""
    defaults = preset(settings.recipe) if settings.recipe else type(settings)()
    before = flatten(defaults)
    chosen = {k: v for k, v in flatten(settings).items() if k in settings.given or k not in before or v != before[k]}
    return override(defaults, chosen)


def _from_file(path: Path) -> Settings:
    try:
        values = read_json(path) if path.suffix.lower() == ".json" else tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path}: not valid TOML: {error}. Mend that line.") from error
    values = {key.lower(): value for key, value in values.items()}
    check_format(values, FORMAT_VERSION, path)
    values.pop("format_version", None)
    try:
        if not isinstance(values.get("recipe"), str):
            raise SettingsError(f'no recipe is named. Add one, such as recipe = "quick", of: {", ".join(FAMILIES)}.')
        return override(preset(values.pop("recipe").lower()), values)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from error


def to_toml(settings: Settings) -> str:
    """Resolved settings as a file that repeats the whole run."""
    defaults = flatten(preset(settings.recipe)) if settings.recipe else {}
    tables: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for key, value in flatten(settings).items():
        if key in ("stop_after", "minutes") or (
            value is None and defaults.get(key) is None and key not in settings.given
        ):
            continue
        if value is None and any(key in keys for keys in _ALTERNATIVES):
            continue
        if settings.init and key.startswith("model.") and key not in settings.given:
            continue  # the architecture is that of --init
        *sections, name = key.split(".")
        table = tables
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = "none" if value is None else value
    return tomli_w.dumps(tables)
