"""From a recipe's name, a config file or a settings object, and changes on top, to settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.errors import SettingsError
from treadle.recipes.registry import RECIPES, preset
from treadle.run.config_file import read_config
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import flatten


def load_settings(recipe: str | Path | Settings, changes: Mapping[str, Any] | None = None) -> Settings:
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
    chosen = {}
    for key, value in flatten(settings).items():
        if key in settings.given or key not in before or value != before[key]:
            chosen[key] = value
    return override(defaults, chosen)


def _from_file(path: Path) -> Settings:
    values = read_config(path)
    try:
        name = values.pop("recipe", None)
        if not isinstance(name, str):
            raise SettingsError(f'no recipe is named. Add one, such as recipe = "quick", of: {", ".join(RECIPES)}.')
        return override(preset(name.lower()), values)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from error
