"""Every recipe and its presets."""

from collections.abc import Iterable
from dataclasses import replace

from treadle.errors import SettingsError, suggestion
from treadle.recipes.chat.recipe import CHAT
from treadle.recipes.distill.recipe import DISTILL
from treadle.recipes.encoder.recipe import CLASSIFIER, ENCODER
from treadle.recipes.preference.recipe import PREFERENCE, REWARD
from treadle.recipes.pretrain.recipe import DEMO, DENSE, MOE, QUICK
from treadle.recipes.rl.recipe import RL
from treadle.recipes.shared.recipe import Recipe
from treadle.recipes.writer.recipe import WRITER
from treadle.settings.foreign import GUIDE, command_for
from treadle.settings.run import Settings

RECIPES = {
    recipe.name: recipe
    for recipe in (DEMO, QUICK, DENSE, MOE, CHAT, PREFERENCE, REWARD, DISTILL, RL, ENCODER, CLASSIFIER, WRITER)
}


def presets() -> dict[str, Settings]:
    found = {}
    for recipe in RECIPES.values():
        for name, settings in recipe.presets.items():
            found[name] = replace(settings, recipe=name)
    return found


def preset(name: str) -> Settings:
    known = presets()
    if name not in known:
        raise SettingsError(
            f"unknown recipe {name!r}. {_advice(name, known)} "
            f"Name a .toml, .json or .py file, or one of: {', '.join(known)}."
        )
    return known[name]


def _advice(name: str, known: Iterable[str]) -> str:
    if name.lower().endswith((".yml", ".yaml")):
        return f"treadle does not read YAML. {GUIDE}"
    command = command_for(name)
    return f"Use `{command}`." if command else suggestion(name, known)


def recipe_of(settings: Settings) -> Recipe:
    for recipe in RECIPES.values():
        if settings.recipe in recipe.presets:
            return recipe
    raise SettingsError("These settings name no recipe. Use a recipe's class, such as QuickSettings, or a Job.")
