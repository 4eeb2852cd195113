"""The recipes that pretrain a causal model on text."""

from typing import TYPE_CHECKING

from treadle.recipes.pretrain.guide import DEMO_GUIDE, DENSE_GUIDE, MOE_GUIDE, QUICK_GUIDE
from treadle.recipes.pretrain.moe_settings import MOE_PRESETS, MoeSettings
from treadle.recipes.pretrain.settings import DEMO_PRESETS, DENSE_PRESETS, QUICK_PRESETS, DenseSettings, QuickSettings
from treadle.recipes.shared.recipe import Recipe

if TYPE_CHECKING:
    from treadle.job import Job


def _build_demo(settings: QuickSettings) -> "Job":
    from treadle.recipes.pretrain.demo import build

    return build(settings)


def _build_quick(settings: QuickSettings) -> "Job":
    from treadle.recipes.pretrain.quick import build

    return build(settings)


def _build_dense(settings: DenseSettings) -> "Job":
    from treadle.recipes.pretrain.dense import build

    return build(settings)


def _build_moe(settings: MoeSettings) -> "Job":
    from treadle.recipes.pretrain.moe import build

    return build(settings)


DEMO = Recipe(name="demo", presets=DEMO_PRESETS, guide=DEMO_GUIDE, build=_build_demo, needs_data=False)
QUICK = Recipe(name="quick", presets=QUICK_PRESETS, guide=QUICK_GUIDE, build=_build_quick)
DENSE = Recipe(name="dense", presets=DENSE_PRESETS, guide=DENSE_GUIDE, build=_build_dense)
MOE = Recipe(name="moe", presets=MOE_PRESETS, guide=MOE_GUIDE, build=_build_moe)
