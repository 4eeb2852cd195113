"""Model folders: config.json, safetensors, a tokenizer, and treadle.json, which says how the model was fed.

This is what all architectures share. `registry.open_model` opens a folder.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from treadle.data.chat.template_defaults import with_template_defaults
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError
from treadle.models.base import Model
from treadle.models.own_files import written_by_release
from treadle.models.weights import LazyStateDict
from treadle.settings.values import changed, checked, flag
from treadle.storage.files import check_format, read_json, write_json
from treadle.storage.outputs import writing_folder

Config = TypeVar("Config")

FORMAT_VERSION = 1
DEFAULTS_FILE = "treadle.json"
GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class LoadOptions:
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The user's --model.* settings."""
    trust_remote_code: bool = False
    task_heads: bool = False
    """Ignore weights that the architecture lacks, such as the heads of a reader's own tasks."""
    weights_follow: bool = False
    """The folder is a checkpoint's description: its weights lie elsewhere."""

    def adjust(self, config: Config, has_weights: bool) -> Config:
        """The config with the user's changes. Once there are weights, only its ADJUSTABLE settings may differ."""
        try:
            changes = checked(config, self.changes, "model.")
        except SettingsError as error:
            raise SettingsError(f"The model of --init cannot take this: {error}") from error
        if has_weights or self.weights_follow:
            adjustable = getattr(config, "ADJUSTABLE", ())
            for key, value in changes.items():
                name = key.removeprefix("model.")
                current = getattr(config, name)
                if value != current and name not in adjustable:
                    raise SettingsError(
                        f"{flag(key)} is {value}, but the weights of --init have {current}. Leave it out."
                    )
        return changed(config, self.changes)


@dataclass(frozen=True)
class ModelFiles:
    """What a model folder holds."""

    model: Model
    """Usually on the meta device."""
    weights: LazyStateDict
    """Under the model's own names. Empty for a folder with only a configuration."""
    tokenizer: Tokenizer | None = None
    inference_defaults: Mapping[str, Any] = field(default_factory=dict)
    path: Path | None = None
    new_rows: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The tokens that `new_tokens.with_new_rows` has added since the folder was read."""


OpenModel = Callable[[Path, LoadOptions], ModelFiles]
"""`registry.open_model`. A model that is built on another is handed it, because the registry imports that model."""


def read_tokenizer(folder: Path) -> Tokenizer | None:
    if not (folder / "tokenizer.json").exists():
        return None
    return Tokenizer.load(folder)


def read_generation_config(folder: Path) -> dict[str, Any]:
    """generation_config.json, with the folder's stop ids as a list. Without that file, config.json names them."""
    generation = {}
    if (folder / GENERATION_FILE).exists():
        generation = read_json(folder / GENERATION_FILE)
        generation.pop("_from_model_config", None)  # transformers would then prefer config.json
        generation.pop("transformers_version", None)
    elif (folder / "config.json").exists():
        generation["eos_token_id"] = read_json(folder / "config.json").get("eos_token_id")
    stop_ids = generation.pop("eos_token_id", None)
    if isinstance(stop_ids, int):
        stop_ids = [stop_ids]
    stop_ids = read_inference_defaults(folder).get("stop_ids") or stop_ids
    if stop_ids:
        generation["eos_token_id"] = stop_ids
    return generation


def read_inference_defaults(folder: Path) -> dict[str, Any]:
    if not (folder / DEFAULTS_FILE).exists():
        return {}
    defaults = read_json(folder / DEFAULTS_FILE)
    check_format(defaults, FORMAT_VERSION, folder)
    return defaults


def describe_model(folder: Path, files: ModelFiles) -> None:
    """Write all but the weights, under the model's own parameter names: what a checkpoint needs to stand alone."""
    folder.mkdir()
    _write_tokenizer(folder, files)
    files.model.write_config(folder)
    _write_extras(folder, files)


def write_model(folder: Path, files: ModelFiles) -> None:
    """Write a model folder, whole or not at all. Files of the user's in it are kept, if need be under another name."""
    with writing_folder(folder, written_by_release, set_aside=True) as scratch:
        fill_model_folder(scratch, files)


def fill_model_folder(empty_folder: Path, files: ModelFiles) -> None:
    _write_tokenizer(empty_folder, files)  # first, as the architecture that a model is written in can depend on it
    files.model.write(empty_folder, files.weights)
    _write_extras(empty_folder, files)


def _write_tokenizer(folder: Path, files: ModelFiles) -> None:
    if files.tokenizer is not None:
        with_template_defaults(files.tokenizer, files.inference_defaults.get("template_kwargs", {})).save(folder)


def _write_extras(folder: Path, files: ModelFiles) -> None:
    defaults = dict(files.inference_defaults)
    stop_ids = _stop_ids(files)
    if stop_ids:
        defaults["stop_ids"] = stop_ids
    write_json(folder / DEFAULTS_FILE, defaults | {"format_version": FORMAT_VERSION})
    if files.model.causal and (folder / "config.json").exists():
        _write_special_ids(folder, files, stop_ids)


def _stop_ids(files: ModelFiles) -> list[int]:
    """The ids that this run ended texts with, and those that the model stopped at before."""
    own = list(files.inference_defaults.get("stop_ids") or ())
    inherited = files.model.generation_config.get("eos_token_id", ())
    if inherited and not own and files.tokenizer is not None and files.tokenizer.eos_id is not None:
        own = [files.tokenizer.eos_id]
    return list(dict.fromkeys([*own, *inherited]))


def _write_special_ids(folder: Path, files: ModelFiles, stop_ids: list[int]) -> None:
    """Left out, these would take the architecture's defaults in transformers, which belong to another vocabulary."""
    ids: dict[str, Any] = {}
    for role in ("bos", "eos", "pad"):
        token = files.tokenizer.special_id(role) if files.tokenizer else None
        if token is not None and token >= files.model.vocab_size:  # a spare token, for which the model has no row
            token = None
        ids[f"{role}_token_id"] = token
    if files.model.task == "reward":
        # transformers reads the score at the last token that is not padding, which must be the reply's end marker.
        pad_id = None if ids["pad_token_id"] in stop_ids else ids["pad_token_id"]
        write_json(folder / "config.json", ids | read_json(folder / "config.json") | {"pad_token_id": pad_id})
        return
    config = ids | read_json(folder / "config.json")
    if files.model.task == "classifier" and files.tokenizer is not None:
        # The label too is read at the last token that is not padding, which must be the text's last.
        ends_in_padding = files.tokenizer.backend.encode("a").ids[-1] == ids["pad_token_id"]
        config["pad_token_id"] = None if ends_in_padding else ids["pad_token_id"]
    write_json(folder / "config.json", config)

    if not (folder / GENERATION_FILE).exists():
        generation = ids | dict(files.model.generation_config)
        if stop_ids:
            generation["eos_token_id"] = stop_ids[0] if len(stop_ids) == 1 else stop_ids
        write_json(folder / GENERATION_FILE, {key: value for key, value in generation.items() if value is not None})
