"""A causal model from transformers with a score head: its own class for sequence classification."""

import copy
from collections.abc import Sequence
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
    """With labels it is a classifier."""

    problem_type: str | None = None

    def __init__(self, config: Any, folder: Path, trusted: bool, labels: Sequence[str] = ()) -> None:
        config = copy.deepcopy(config)
        config.id2label = dict(enumerate(labels or ["reward"]))
        config.label2id = {name: number for number, name in config.id2label.items()}
        config.problem_type = None
        inner = empty_module("AutoModelForSequenceClassification", config, trusted)
        if not hasattr(inner, "score") or inner.score.bias is not None:
            raise InputError(f"{folder}: transformers has no plain score head for this model. Choose another model.")
        inner.config.architectures = [type(inner).__name__]
        super().__init__(inner, folder, trusted)
        self.labels = tuple(labels)
        self.task = "classifier" if labels else "reward"
        set_spec(self, "score.weight", Spec(Role.HEAD, constant(0)))

    def head(self) -> Head:
        return Head(self.inner.score.weight)

    def _run(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Any]:
        output = self.inner.base_model(input_ids=tokens, **options)
        return output.last_hidden_state, output


def open_reward_model(folder: Path, config: Any, options: LoadOptions) -> tuple[HFRewardModel, LazyStateDict]:
    labels = [str(config.id2label[number]) for number in range(config.num_labels)]
    model = HFRewardModel(config, folder, options.trust_remote_code, labels if len(labels) > 1 else ())
    model.problem_type = config.problem_type
    return model, read_hf_weights(model.inner, folder)
