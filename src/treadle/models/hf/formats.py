"""Opening a folder through transformers, as a causal model or as an encoder."""

from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.models.base import Model
from treadle.models.folder import LoadOptions
from treadle.models.hf.base import has_class_head, open_config
from treadle.models.hf.causal import open_causal
from treadle.models.hf.encoder import open_encoder
from treadle.models.hf.reward import open_reward_model
from treadle.models.weights import LazyStateDict


def open_folder(folder: Path, options: LoadOptions) -> tuple[Model, LazyStateDict]:
    config = open_config(folder, options)
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{folder} is an encoder-decoder ({config.model_type}). Give a decoder or an encoder.")
    if _is_encoder(config):
        return open_encoder(folder, config, options)
    if has_class_head(config) and not options.task_heads:
        return open_reward_model(folder, config, options)
    return open_causal(folder, config, options)


def _is_encoder(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
