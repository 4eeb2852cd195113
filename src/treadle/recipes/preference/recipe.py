"""The recipes that learn from preferences."""

from typing import TYPE_CHECKING

from treadle.recipes.preference.guide import PREFERENCE_GUIDE, REWARD_GUIDE
from treadle.recipes.preference.settings import PRESETS, REWARD_PRESETS, PreferenceSettings
from treadle.recipes.shared.recipe import Recipe
from treadle.settings.compute import Compute

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel
    from treadle.job import Job
    from treadle.models.folder import ModelFiles


def _build(settings: PreferenceSettings) -> "Job":
    from treadle.recipes.preference.build import build

    return build(settings)


def _load_reward_model(files: "ModelFiles", compute: Compute) -> "LoadedModel":
    from treadle.recipes.preference.inference import LoadedRewardModel

    return LoadedRewardModel(files, compute)


PREFERENCE = Recipe(name="preference", presets=PRESETS, guide=PREFERENCE_GUIDE, build=_build)
REWARD = Recipe(name="reward", presets=REWARD_PRESETS, guide=REWARD_GUIDE, build=_build, load=_load_reward_model)
