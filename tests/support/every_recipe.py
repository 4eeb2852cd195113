"""For tests that must hold for every recipe in the registry, those still to come included."""

import pytest

from treadle.recipes.registry import RECIPES, preset, recipe_of

from support import tiny_runs

_RECIPE_OF = {name: recipe_of(preset(words.split()[0])).name for name, words in tiny_runs.RUNS.items()}
NAMES = [*_RECIPE_OF, *(name for name in RECIPES if name not in _RECIPE_OF.values())]
"""Each tiny run, and each recipe that has none."""


def words(name, folder, steps=2):
    if name in tiny_runs.RUNS:
        return tiny_runs.words(name, folder, steps)
    if RECIPES[name].needs_data:
        pytest.fail(f"Add a run of the recipe {name} to support/tiny_runs.py.")
    return [name, *tiny_runs.words("quick", folder, steps)[1:]]
