"""Every architecture that treadle can open, and `open_model`, which picks one for a folder.

To add an architecture, give its folder an `open_folder` function, and list that in BY_MODEL_TYPE.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from treadle.errors import InputError, notice
from treadle.models import changed, lora, reward
from treadle.models.base import Model
from treadle.models.decoder import model as decoder
from treadle.models.decoder.formats import Unsupported
from treadle.models.decoder.pt_import import open_pt
from treadle.models.encoder import model as encoder
from treadle.models.folder import (
    FORMAT_VERSION,
    LoadOptions,
    ModelFiles,
    read_generation_config,
    read_inference_defaults,
    read_tokenizer,
)
from treadle.models.hf import formats as hf
from treadle.models.looped import model as looped
from treadle.models.lora_targets import name_in_peft
from treadle.models.moe import model as moe
from treadle.models.prequantized import is_bitsandbytes, nf4_layers
from treadle.models.quantizing import quantizable_layers
from treadle.models.weights import LazyStateDict, check_names, model_tensors, read_stored
from treadle.models.writer import formats as writer
from treadle.settings.limits import check_model_config
from treadle.storage.files import check_format, read_json

OpenFolder = Callable[[Path, Mapping[str, Any], LoadOptions], tuple[Model, LazyStateDict]]
"""From a folder and its parsed configuration to the model, and its weights under the model's own names."""

BY_MODEL_TYPE: dict[str, OpenFolder] = {
    "gpt2": decoder.open_folder,
    "llama": decoder.open_folder,
    "mistral": decoder.open_folder,
    "qwen2": decoder.open_folder,
    "qwen3": decoder.open_folder,
    "treadle_decoder": decoder.open_folder,
    "grug_moe": moe.open_folder,
    "dory": looped.open_folder,
    "kbert": encoder.open_folder,
    changed.MODEL_TYPE: changed.open_folder,
}
"""By the model_type in config.json. Any other type runs through transformers."""


def open_model(path: Path, options: LoadOptions | None = None) -> ModelFiles:
    """A model folder or a .pt file."""
    options = options or LoadOptions()
    if path.is_file():
        model, weights = open_pt(path, options)
        files = ModelFiles(model, weights, path=path)
    else:
        files = _open_folder(path, options)
    if options.task_heads:
        known = model_tensors(files.model)
        files = replace(files, weights={name: read for name, read in files.weights.items() if name in known})
    if files.weights and not files.model.borrowed():
        check_names(files.model, files.weights, path)
    return files


BY_FILE: dict[str, OpenFolder] = {
    lora.CONFIG_FILE: partial(lora.open_folder, open_base=open_model),
    writer.DESCRIPTION_FILE: partial(writer.open_folder, open_reader=open_model),
}
"""Models that are built on another one, by the file that describes them in place of a config.json."""


def _open_folder(folder: Path, options: LoadOptions) -> ModelFiles:
    inference_defaults = read_inference_defaults(folder)
    tokenizer = read_tokenizer(folder)
    model, weights = _open_architecture(folder, options)
    if tokenizer is None and isinstance(model, lora.Adapted):  # PEFT saves none beside an adapter
        tokenizer = model.adapter.base_tokenizer
    if weights or options.weights_follow:  # a bare configuration may be trained with any vocabulary
        # An adapter's model already has its base's.
        model.generation_config = {**model.generation_config, **read_generation_config(folder)}
    if model.causal and "eos_token_id" in model.generation_config:
        inference_defaults["stop_ids"] = model.generation_config["eos_token_id"]
    return ModelFiles(model, weights, tokenizer, inference_defaults, folder)


def _open_architecture(folder: Path, options: LoadOptions) -> tuple[Model, LazyStateDict]:
    for name, open_folder in BY_FILE.items():
        if (folder / name).exists():
            return open_folder(folder, _read_config(folder / name), options)

    file = folder / "config.json"
    if not file.exists():
        raise InputError(f"{folder} has no config.json. Give a run folder, a checkpoint, a model folder or a Hub name.")
    config = _read_config(file)
    if not is_bitsandbytes(config):
        return _open_by_type(folder, config, options)
    quantization = config.pop("quantization_config")
    model, weights = _open_by_type(folder, config, options)
    if weights:
        model.quantized_layers = _published_layers(model, folder, config["model_type"])
    elif quantization.get("load_in_4bit") and quantization.get("bnb_4bit_quant_type") == "nf4":
        model.quantized_layers = quantizable_layers(model)
    if weights and not model.quantized_layers:
        notice(f"{folder} is quantized, but not to NF4, so it is dequantized. To save memory, add --quantize nf4.")
    return model, weights


def _published_layers(model: Model, folder: Path, model_type: str) -> tuple[str, ...]:
    """The layers that the folder holds in NF4. Names are compared from the block's number on, as prefixes vary."""

    def within_blocks(name: str) -> str:
        return re.sub(r"^\D*\.(?=\d)", "", name)

    stored = {within_blocks(name) for name in nf4_layers(read_stored(folder))}
    layers = []
    for name in quantizable_layers(model):
        if within_blocks(name_in_peft(name, is_gpt2=model_type == "gpt2")) in stored:
            layers.append(name)
    return tuple(layers)


def _open_by_type(folder: Path, config: Mapping[str, Any], options: LoadOptions) -> tuple[Model, LazyStateDict]:
    file = folder / "config.json"
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise InputError(f'{file} has no model_type. Add one, such as "llama".')
    if model_type in BY_MODEL_TYPE:
        try:
            model, weights = BY_MODEL_TYPE[model_type](folder, config, options)
            if model.causal and reward.is_classifier(config) and not options.task_heads:
                reward.open_with_score_head(model, config, weights)
            return model, weights
        except Unsupported as error:
            notice(f"{file} asks for {error}, which treadle's own decoder lacks, so it runs through transformers.")
    return hf.open_folder(folder, options)


def _read_config(file: Path) -> dict[str, Any]:
    config = read_json(file)
    check_format(config, FORMAT_VERSION, file)
    check_model_config(config, file)
    return config
