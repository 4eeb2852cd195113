"""The head with which a reader that is a classifier gives its label."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from treadle.models import lora
from treadle.models.reward import SCORE, is_classifier, labels_in
from treadle.models.weights import read_file, read_weights
from treadle.storage.files import read_json


class ClassHead(NamedTuple):
    labels: tuple[str, ...]
    read_weight: Callable[[], Tensor]
    """Gives [labels, D]."""


def read_class_head(folder: Path) -> ClassHead | None:
    """Of a model folder or an adapter. A reader is opened as a plain decoder, without it."""
    if (folder / lora.BASE_FILE).exists():
        labels = tuple(read_json(folder / lora.BASE_FILE).get("labels", ()))
        return ClassHead(labels, read_file(folder / lora.WEIGHTS_FILE)[lora.PEFT_SCORE]) if labels else None
    if not (folder / "config.json").exists():
        return None
    config = read_json(folder / "config.json")
    if not is_classifier(config) or config.get("problem_type") not in (None, "single_label_classification"):
        return None
    weights = read_weights(folder)
    labels = labels_in(config, weights)
    return ClassHead(labels, weights[SCORE]) if labels and SCORE in weights else None
