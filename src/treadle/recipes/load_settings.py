"""From a recipe's name, a config file, a recipe file or a settings object, and changes on top, to settings."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.data.read.memory import as_patterns
from treadle.errors import SettingsError
from treadle.recipes.custom.recipe_file import defaults_of, load_recipe_file
from treadle.recipes.registry import RECIPES, preset
from treadle.run.config_file import CONFIG, is_written_by_treadle, read_code_keys, read_config
from treadle.run.record import RECORD
from treadle.settings.override import override
from treadle.settings.recipe_file import MODEL_BUILDERS, PYTHON_JOB, RECIPE_FILE, TRUSTED_FILE
from treadle.settings.run import Settings
from treadle.settings.values import flatten

_DATA_KEYS = {"data", "eval_data"}
"""From Python, these may hold records or tables."""


def load_settings(recipe: str | Path | Settings, changes: Mapping[str, Any] | None = None) -> Settings:
    """The recipe's defaults, then the file's values, then `changes`, whose keys may be dotted or nested."""
    changes = dict(changes or {})
    for key in _DATA_KEYS & changes.keys():
        changes[key] = as_patterns(changes[key], key)
    if isinstance(recipe, Settings):
        paths = {key: as_patterns(getattr(recipe, key), key) for key in _DATA_KEYS}
        settings = _from_object(replace(recipe, **paths))
    elif Path(recipe).suffix.lower() in (".toml", ".json"):
        settings = _from_file(Path(recipe), trusted=changes.get("trust_remote_code") is True)
        settings = _tied_to_its_run(settings, Path(recipe))
    elif _is_code(recipe):
        settings = load_recipe_file(Path(recipe))
    else:
        settings = preset(str(recipe))
    return override(settings, changes)


def _is_code(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".py"


def _from_object(settings: Settings) -> Settings:
    """Settings made in Python do not know what was chosen, so count whatever differs from the defaults."""
    defaults = defaults_of(settings)
    before = flatten(defaults)
    chosen = {}
    for key, value in flatten(settings).items():
        if key in settings.given or key not in before or value != before[key]:
            chosen[key] = value
    return replace(override(defaults, chosen), from_run=settings.from_run)


def _tied_to_its_run(settings: Settings, path: Path) -> Settings:
    """A run's config.toml goes on in its own folder, wherever that now lies. With another --out it is a repeat."""
    if not is_written_by_treadle(path):
        return settings
    is_in_run = path.name == CONFIG and (path.parent / RECORD).is_file()
    if is_in_run and settings.run_folder.resolve() != path.parent.resolve():
        settings = override(settings, {"out": path.parent})
    return replace(settings, from_run=settings.given)


def _from_file(path: Path, trusted: bool) -> Settings:
    values = read_config(path)
    code = read_code_keys(path)
    try:
        name = values.pop("recipe", None)
        if PYTHON_JOB in code:
            raise SettingsError(
                f"this run's job was put together by a Python program ({code[PYTHON_JOB]}), and its settings alone "
                "would train another model. Run that program again, or write it as a recipe file: see docs/python.md."
            )
        if not isinstance(name, str):
            raise SettingsError(f'no recipe is named. Add one, such as recipe = "quick", of: {", ".join(RECIPES)}.')
        name = str(code.get(RECIPE_FILE, name))
        if RECIPE_FILE not in code and not _is_code(name):
            return override(preset(name.lower()), values)
        file = path.parent / name
        if not trusted and os.environ.get(TRUSTED_FILE) != str(file):
            raise SettingsError(f"this runs the code in {file}. Read that, then add --trust-remote-code.")
        return override(load_recipe_file(file), values)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from error


def _build_model_again(*arguments: Any) -> Any:
    from treadle.recipes.custom.model import build_again  # it needs torch

    return build_again(*arguments)


MODEL_BUILDERS[RECIPE_FILE] = _build_model_again
