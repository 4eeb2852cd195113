"""Model folders: config.json, safetensors, a tokenizer, and treadle.json, which says how the model was fed."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError, notice
from treadle.models.base import Model
from treadle.models.decoder import formats as decoder_formats
from treadle.models.decoder.model import Decoder
from treadle.models.decoder.pt_import import read_pt
from treadle.models.weights import LazyStateDict, check_names, model_tensors, read_weights
from treadle.settings.values import changed, checked, flag
from treadle.storage.files import check_format, read_json, replacing, write_json

C = TypeVar("C")

FORMAT_VERSION = 1
DEFAULTS_FILE = "treadle.json"

# Each of these modules of treadle.models has open_folder(folder, config, opening) -> (model, weights).
BY_MODEL_TYPE = {"grug_moe": "moe.model", "dory": "looped.model", "kbert": "encoder.model"}
BY_FILE = {"adapter_config.json": "lora", "writer.json": "writer.formats"}
OTHERWISE = "hf.causal"


@dataclass(frozen=True)
class LoadOptions:
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The user's --model.* settings."""
    trust_remote_code: bool = False
    task_heads: bool = False
    """Pass over weights that the architecture lacks, as those of a reader's own tasks."""
    weights_follow: bool = False
    """The folder is a checkpoint's description: its weights lie elsewhere."""

    def adjust(self, config: C, has_weights: bool) -> C:
        """Once there are weights, only a config's ADJUSTABLE settings may differ."""
        try:
            changes = checked(config, self.changes, "model.")
        except SettingsError as error:
            raise SettingsError(f"The model of --init cannot take this: {error}") from error
        for key, value in changes.items() if has_weights or self.weights_follow else ():
            name = key.removeprefix("model.")
            if value != getattr(config, name) and name not in getattr(config, "ADJUSTABLE", ()):
                raise SettingsError(
                    f"{flag(key)} is {value}, but the weights of --init have {getattr(config, name)}. Leave it out."
                )
        return changed(config, self.changes)


@dataclass(frozen=True)
class ModelFiles:
    model: Model
    """Usually on the meta device."""
    weights: LazyStateDict
    """Under the model's own names. Empty for a folder with only a configuration."""
    tokenizer: Tokenizer | None = None
    inference_defaults: Mapping[str, Any] = field(default_factory=dict)
    path: Path | None = None


def open_model(path: Path, opening: LoadOptions | None = None) -> ModelFiles:
    opening = opening or LoadOptions()
    if path.is_file():
        config, weights = read_pt(path)
        stored = ModelFiles(Decoder(opening.adjust(config, True)), weights, path=path)
    else:
        inference_defaults = read_json(path / DEFAULTS_FILE) if (path / DEFAULTS_FILE).exists() else {}
        check_format(inference_defaults, FORMAT_VERSION, path)
        tokenizer = Tokenizer.load(path) if (path / "tokenizer.json").exists() else None
        stored = ModelFiles(
            *_open_architecture(path, opening), tokenizer, _generation_defaults(path) | inference_defaults, path
        )
    if opening.task_heads:
        known = model_tensors(stored.model)
        stored = replace(stored, weights={name: read for name, read in stored.weights.items() if name in known})
    if stored.weights and not stored.model.borrowed():
        check_names(stored.model, stored.weights, path)
    return stored


def _open_architecture(folder: Path, opening: LoadOptions) -> tuple[Model, LazyStateDict]:
    file = next((folder / name for name in (*BY_FILE, "config.json") if (folder / name).exists()), None)
    if file is None:
        raise InputError(f"{folder} has no config.json. Give a run folder, a checkpoint, a model folder or a Hub name.")
    config = read_json(file)
    check_format(config, FORMAT_VERSION, file)
    family = config.get("model_type")
    if file.name == "config.json" and not isinstance(family, str):
        raise InputError(f'{file} has no model_type. Add one, such as "llama".')
    if family in (*decoder_formats.ARCHITECTURES, decoder_formats.OWN_TYPE) and file.name == "config.json":
        try:
            settings = decoder_formats.read_config(config)
        except decoder_formats.Unsupported as error:
            notice(f"{file} asks for {error}, which treadle's own decoder lacks, so it runs through transformers.")
        except SettingsError as error:
            raise InputError(f"{file}: {error}") from error
        else:
            weights = decoder_formats.from_transformers(config["model_type"], settings, read_weights(folder))
            return Decoder(opening.adjust(settings, bool(weights))), weights
    module = BY_FILE.get(file.name) or BY_MODEL_TYPE.get(str(family), OTHERWISE)
    return importlib.import_module(f"treadle.models.{module}").open_folder(folder, config, opening)


def _generation_defaults(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    stops = read_json(file).get("eos_token_id") if file.exists() else None
    return {} if stops is None else {"stop_ids": stops if isinstance(stops, list) else [stops]}


def describe_model(folder: Path, stored: ModelFiles) -> None:
    """All but the weights, under the model's own parameter names: what a checkpoint needs to stand alone."""
    folder.mkdir()
    stored.model.write_config(folder)
    _write_extras(folder, stored)


def write_model(folder: Path, stored: ModelFiles) -> None:
    """Whole or not at all."""
    with replacing(folder) as scratch:
        scratch.mkdir()
        stored.model.write(scratch, stored.weights)
        _write_extras(scratch, stored)


def _write_extras(folder: Path, stored: ModelFiles) -> None:
    write_json(folder / DEFAULTS_FILE, {**stored.inference_defaults, "format_version": FORMAT_VERSION})
    tokenizer = stored.tokenizer
    if tokenizer is not None:
        tokenizer.save(folder)
    if stored.model.causal and (folder / "config.json").exists():
        # Left out, these would take the architecture's defaults, which belong to another vocabulary.
        ids: dict[str, Any] = {f"{r}_token_id": tokenizer and tokenizer.special_id(r) for r in ("bos", "eos", "pad")}
        write_json(folder / "config.json", ids | read_json(folder / "config.json"))
        if not (folder / "generation_config.json").exists():
            ids["eos_token_id"] = stored.inference_defaults.get("stop_ids") or ids["eos_token_id"]
            write_json(folder / "generation_config.json", {key: ids[key] for key in ids if ids[key] is not None})
