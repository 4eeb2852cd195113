"""The recipe for reinforcement learning."""

from typing import TYPE_CHECKING

from treadle.recipes.rl.guide import RL_GUIDE
from treadle.recipes.rl.settings import PRESETS, RLSettings
from treadle.recipes.shared.recipe import Recipe

if TYPE_CHECKING:
    from treadle.job import Job


def _build(settings: RLSettings) -> "Job":
    from treadle.recipes.rl.build import build

    return build(settings)


RL = Recipe(name="rl", presets=PRESETS, guide=RL_GUIDE, build=_build)
