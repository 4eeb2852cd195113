"""The recipe for distillation."""

from typing import TYPE_CHECKING

from treadle.recipes.distill.guide import DISTILL_GUIDE
from treadle.recipes.distill.settings import PRESETS, DistillSettings
from treadle.recipes.shared.recipe import Recipe

if TYPE_CHECKING:
    from treadle.job import Job


def _build(settings: DistillSettings) -> "Job":
    from treadle.recipes.distill.build import build

    return build(settings)


DISTILL = Recipe(name="distill", presets=PRESETS, guide=DISTILL_GUIDE, build=_build)
