"""The recipe that trains an adapter to write from a frozen reader's state."""

from typing import TYPE_CHECKING

from treadle.recipes.shared.recipe import Recipe
from treadle.recipes.writer.guide import WRITER_GUIDE
from treadle.recipes.writer.settings import PRESETS, WriterSettings
from treadle.settings.compute import Compute

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel
    from treadle.job import Job
    from treadle.models.folder import ModelFiles


def _build(settings: WriterSettings) -> "Job":
    from treadle.recipes.writer.build import build

    return build(settings)


def _load(files: "ModelFiles", compute: Compute) -> "LoadedModel":
    from treadle.recipes.writer.inference import LoadedWriter

    return LoadedWriter(files, compute)


WRITER = Recipe(name="writer", presets=PRESETS, guide=WRITER_GUIDE, build=_build, load=_load)
