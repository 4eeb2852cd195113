"""Reward models: any decoder, with a head that gives one score in place of the next token's logits."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.models.base import Flops, Model
from treadle.models.folder import ModelFiles
from treadle.models.hf.causal import HFCausalLM
from treadle.models.hf.reward import HFRewardModel, check_one_label
from treadle.models.parameters import Linear, Role, constant
from treadle.models.weights import LazyStateDict, model_tensors
from treadle.ops.loss import Head
from treadle.storage.files import read_json, write_json

SCORE = "score.weight"
"""The head's name, here and in transformers."""
_CLASSIFIER = "ForSequenceClassification"


class Scoring(Model):
    """Mixed into the class of one of treadle's own decoders, which so keeps its names and its layouts."""

    task = "reward"
    score: Linear

    def head(self) -> Head:
        return Head(self.score.weight)

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        of_head = 2 * self.vocab_size * self.score.weight.shape[1]
        nominal, attended = super().flops(seq_len, loops)
        return Flops(nominal - of_head, attended - of_head)

    def write_config(self, folder: Path) -> None:
        super().write_config(folder)
        _mark_as_classifier(folder)

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        super().write(folder, weights)
        _mark_as_classifier(folder)


def _mark_as_classifier(folder: Path) -> None:
    config = read_json(folder / "config.json")
    if is_classifier(config):  # `write` may have called `write_config`
        return
    if "architectures" in config:
        config |= {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
    family = config.get("architectures", ["Treadle"])[0].removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    write_json(folder / "config.json", config | {"architectures": [family + _CLASSIFIER]})


def is_classifier(config: Mapping[str, Any]) -> bool:
    return any(name.endswith(_CLASSIFIER) for name in config.get("architectures") or ())


def open_as_reward_model(model: Model, config: Mapping[str, Any], folder: Path) -> None:
    """For one of treadle's own decoders, whose folder says that it is a classifier."""
    check_one_label(len(config.get("id2label") or ()) or 1, folder)
    add_score_head(model)


def add_score_head(model: Any) -> None:
    """To one of treadle's own decoders, in place. The head starts at zero."""
    width = model.head().weight.shape[1]
    if hasattr(model, "lm_head"):
        del model.lm_head
    if getattr(model.config, "head_bias", False):
        model.config = replace(model.config, head_bias=False)
    model.score = Linear(width, 1, constant(0), Role.HEAD)
    model.__class__ = type(f"Scoring{type(model).__name__}", (Scoring, type(model)), {})


def with_score_head(decoder: ModelFiles, trusted: bool) -> ModelFiles:
    """A new reward model from a decoder, which it takes over. A reward model stays as it is."""
    model = decoder.model
    if model.task == "reward":
        return decoder
    if isinstance(model, HFCausalLM):
        assert decoder.path is not None
        model = HFRewardModel(model.inner.config, decoder.path, trusted)
        model.quantized_layers = decoder.model.quantized_layers
    else:
        add_score_head(model)
    names = model_tensors(model).keys() - {SCORE}
    if decoder.weights and not names <= decoder.weights.keys():
        raise InputError(f"{decoder.path}: its classifier in transformers has other weights. Choose another model.")
    return replace(
        decoder, model=model, weights={name: read for name, read in decoder.weights.items() if name in names}
    )
