"""A module for each recipe, whose `build(settings)` puts a job together. It reads data, and allocates no weights.

Without data, `build` stands random rows in for it and downloads no tokenizer: that is how `plan` and `bench` work.
"""

import importlib

from treadle.errors import SettingsError
from treadle.job import Job
from treadle.recipes.mixing import with_sources_as_data
from treadle.recipes.presets import family_of
from treadle.settings.run import Settings

_BUILDS = {name: f"pretrain.{name}" for name in ("demo", "quick", "dense", "moe")}
_BUILDS |= {name: f"{name}.build" for name in ("chat", "encoder", "writer")} | {
    "classifier": "encoder.classifier.build"
}


def build(settings: Settings) -> Job:
    if not settings.recipe:
        raise SettingsError("These settings name no recipe. Use a recipe's class, such as QuickSettings, or a Job.")
    return importlib.import_module(f"treadle.recipes.{_BUILDS[family_of(settings.recipe)]}").build(
        with_sources_as_data(settings)
    )
