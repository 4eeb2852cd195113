"""A causal model from transformers with a score head: its own class for sequence classification, with one label."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.errors import InputError
from treadle.models.folder import LoadOptions
from treadle.models.hf.base import empty_module, read_hf_weights
from treadle.models.hf.causal import HFCausalLM
from treadle.models.parameters import Role, Spec, constant, set_spec
from treadle.models.weights import LazyStateDict
from treadle.ops.loss import Head


class HFRewardModel(HFCausalLM):
    task = "reward"

    def __init__(self, config: Any, folder: Path, trusted: bool) -> None:
        config = copy.deepcopy(config)
        config.num_labels = 1
        config.problem_type = None
        inner = empty_module("AutoModelForSequenceClassification", config, trusted)
        if not hasattr(inner, "score") or inner.score.bias is not None:
            raise InputError(f"{folder}: transformers has no plain score head for this model. Choose another model.")
        inner.config.architectures = [type(inner).__name__]
        super().__init__(inner, folder, trusted)
        set_spec(self, "score.weight", Spec(Role.HEAD, constant(0)))

    def head(self) -> Head:
        return Head(self.inner.score.weight)

    def _run(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Any]:
        output = self.inner.base_model(input_ids=tokens, **options)
        return output.last_hidden_state, output


def open_reward_model(folder: Path, config: Any, options: LoadOptions) -> tuple[HFRewardModel, LazyStateDict]:
    check_one_label(config.num_labels, folder)
    model = HFRewardModel(config, folder, options.trust_remote_code)
    return model, read_hf_weights(model.inner, folder)


def check_one_label(labels: int, folder: Path) -> None:
    if labels != 1:
        raise InputError(f"{folder} is a decoder that gives {labels} labels. Give a reward model, which has one.")
