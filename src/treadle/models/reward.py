"""Any decoder with a score head: one score for a reward model, or one for each label of a classifier."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.models.base import Flops, Model
from treadle.models.folder import ModelFiles
from treadle.models.hf.base import CLASSIFIER_SUFFIX
from treadle.models.hf.causal import HFCausalLM
from treadle.models.hf.reward import HFRewardModel
from treadle.models.parameters import Linear, Role, constant
from treadle.models.weights import LazyStateDict, model_tensors
from treadle.ops.loss import Head
from treadle.storage.files import read_json, write_json

SCORE = "score.weight"
"""The head's name, here and in transformers."""
_KEEPS_LM_HEAD = "_keeps_lm_head"
"""In a checkpoint's config.json, which has no weights beside it to show that."""


class Scoring(Model):
    """Mixed into the class of one of treadle's own decoders, which so keeps its names and its layouts."""

    score: Linear
    labels: tuple[str, ...]
    """Empty for a reward model."""

    def head(self) -> Head:
        return Head(self.score.weight)

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        of_head = 2 * self.vocab_size * self.score.weight.shape[1]
        nominal, attended = super().flops(seq_len, loops)
        return Flops(nominal - of_head, attended - of_head)

    def write_config(self, folder: Path) -> None:
        super().write_config(folder)
        self._mark_as_classifier(folder, {_KEEPS_LM_HEAD: True} if hasattr(self, "lm_head") else {})

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        super().write(folder, weights)
        self._mark_as_classifier(folder, {})

    def _mark_as_classifier(self, folder: Path, notes: Mapping[str, Any]) -> None:
        config = read_json(folder / "config.json")
        names = self.labels or ("reward",)
        config["id2label"] = dict(enumerate(names))
        config["label2id"] = {name: number for number, name in enumerate(names)}
        if not is_classifier(config):  # `write` may have called `write_config`
            family = config.get("architectures", ["Treadle"])[0].removesuffix("ForCausalLM").removesuffix("LMHeadModel")
            config["architectures"] = [family + CLASSIFIER_SUFFIX]
        write_json(folder / "config.json", config | dict(notes))


def is_classifier(config: Mapping[str, Any]) -> bool:
    return any(name.endswith(CLASSIFIER_SUFFIX) for name in config.get("architectures") or ())


def has_score_head(model: Model, labels: Sequence[str] | None = None) -> bool:
    """With `labels`, one for exactly these. A reward model has none."""
    if not isinstance(model, Scoring | HFRewardModel):
        return False
    return labels is None or model.labels == tuple(labels)


def labels_in(config: Mapping[str, Any], weights: LazyStateDict) -> tuple[str, ...]:
    """Of a sequence classifier's folder. transformers leaves its two default names out of config.json."""
    names = {str(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    count = len(names)
    if not names and SCORE in weights:
        count = len(weights[SCORE]())
    if count < 2:
        return ()
    return tuple(names.get(str(number), f"LABEL_{number}") for number in range(count))


def open_with_score_head(model: Model, config: Mapping[str, Any], weights: LazyStateDict) -> None:
    """For one of treadle's own decoders, whose folder says that it is a classifier."""
    keeps_lm_head = "lm_head.weight" in weights
    if not weights:
        keeps_lm_head = bool(config.get(_KEEPS_LM_HEAD))
    add_score_head(model, labels_in(config, weights), keeps_lm_head)


def add_score_head(model: Any, labels: Sequence[str], keeps_lm_head: bool) -> None:
    """To one of treadle's own decoders, in place. The head starts at zero.

    A classifier keeps the vocabulary's head, frozen, so that it can take a writer.
    """
    width = model.head().weight.shape[1]
    if getattr(model.config, "head_bias", False) and not keeps_lm_head:
        model.config = replace(model.config, head_bias=False)
    if hasattr(model, "lm_head"):
        model.lm_head.requires_grad_(False)
        if not keeps_lm_head:
            del model.lm_head
    model.score = Linear(width, len(labels) or 1, constant(0), Role.HEAD)
    model.labels = tuple(labels)
    model.task = "classifier" if labels else "reward"
    if not isinstance(model, Scoring):
        model.__class__ = type(f"Scoring{type(model).__name__}", (Scoring, type(model)), {})


def with_score_head(decoder: ModelFiles, trusted: bool, labels: Sequence[str] = ()) -> ModelFiles:
    """A new classifier, or without labels a reward model, from a decoder, which it takes over.

    One that has this very head already stays as it is.
    """
    model = decoder.model
    if has_score_head(model, labels):
        return decoder
    if isinstance(model, HFCausalLM):
        assert decoder.path is not None
        model = HFRewardModel(model.inner.config, decoder.path, trusted, labels)
        model.quantized_layers = decoder.model.quantized_layers
        model.generation_config = decoder.model.generation_config
    else:
        add_score_head(model, labels, keeps_lm_head=bool(labels))
    names = model_tensors(model).keys() - {SCORE}
    if decoder.weights and not names <= decoder.weights.keys():
        raise InputError(f"{decoder.path}: its classifier in transformers has other weights. Choose another model.")
    weights = {name: read for name, read in decoder.weights.items() if name in names}
    return replace(decoder, model=model, weights=weights)
