"""The recipes that pretrain an encoder, and fine-tune one to classify."""

from typing import TYPE_CHECKING

from treadle.recipes.encoder.classifier.settings import CLASSIFIER_PRESETS, ClassifierSettings
from treadle.recipes.encoder.guide import CLASSIFIER_GUIDE, ENCODER_GUIDE
from treadle.recipes.encoder.settings import ENCODER_PRESETS, EncoderSettings
from treadle.recipes.shared.recipe import Recipe
from treadle.settings.compute import Compute

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel
    from treadle.job import Job
    from treadle.models.folder import ModelFiles


def _build_encoder(settings: EncoderSettings) -> "Job":
    from treadle.recipes.encoder.build import build

    return build(settings)


def _load_encoder(files: "ModelFiles", compute: Compute) -> "LoadedModel":
    from treadle.recipes.encoder.inference import LoadedEncoder

    return LoadedEncoder(files, compute)


def _build_classifier(settings: ClassifierSettings) -> "Job":
    from treadle.recipes.encoder.classifier.build import build

    return build(settings)


def _load_classifier(files: "ModelFiles", compute: Compute) -> "LoadedModel":
    from treadle.recipes.encoder.classifier.inference import LoadedClassifier

    return LoadedClassifier(files, compute)


ENCODER = Recipe(name="encoder", presets=ENCODER_PRESETS, guide=ENCODER_GUIDE, build=_build_encoder, load=_load_encoder)
CLASSIFIER = Recipe(
    name="classifier",
    presets=CLASSIFIER_PRESETS,
    guide=CLASSIFIER_GUIDE,
    build=_build_classifier,
    load=_load_classifier,
)
