"""Every recipe and its presets."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from treadle.errors import SettingsError, suggestion
from treadle.recipes.base import Recipe
from treadle.recipes.chat.recipe import CHAT
from treadle.recipes.distill.recipe import DISTILL
from treadle.recipes.encoder.recipe import CLASSIFIER, ENCODER
from treadle.recipes.preference.recipe import PREFERENCE, REWARD
from treadle.recipes.pretrain.recipe import DEMO, DENSE, MOE, QUICK
from treadle.recipes.rl.recipe import RL
from treadle.recipes.writer.recipe import WRITER
from treadle.settings.foreign import GUIDE, command_for
from treadle.settings.recipe_file import recipe_file_of
from treadle.settings.run import Settings

if TYPE_CHECKING:
    from treadle.job import Job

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


def build(settings: Settings) -> "Job":
    from treadle.recipes.own_job import build_own
    from treadle.run.forking import with_fork

    settings = with_parent(settings)
    if recipe_file_of(settings) is None:
        return with_fork(_build_stock(settings))
    return with_fork(build_own(settings, _build_stock))


def with_parent(settings: Settings) -> Settings:
    """With --from, the settings of the branch. Any others stay as they are."""
    if settings.from_ is None:
        return settings
    from treadle.recipes.branching import with_own_tokenizer, with_parent_settings

    return with_own_tokenizer(with_parent_settings(settings, preset, build))


def _build_stock(settings: Settings) -> "Job":
    from treadle.recipes.inputs import with_input_fingerprints
    from treadle.recipes.mixing import with_sources_as_data
    from treadle.recipes.precision import with_cpu_precision
    from treadle.recipes.tasks import with_tasks
    from treadle.recipes.unused import refuse_unused

    job = recipe_of(settings).build(with_sources_as_data(settings))
    job = with_tasks(job)
    refuse_unused(job, preset(settings.recipe))
    return with_input_fingerprints(with_cpu_precision(job))
