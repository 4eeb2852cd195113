"""The looped model as others store it: Dory's config.json, and three schemes of tensor names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.errors import InputError, SettingsError
from treadle.models.looped.config import LoopedSettings
from treadle.models.weights import LazyStateDict
from treadle.settings.values import Count, changed, convert

MODEL_TYPE = "dory"
_SAME_NAME = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "n_recurrent_loops",
    "sliding_window",
    "initializer_range",
    "ngpt_alpha_init",
)
"""Settings that config.json holds as they are."""
_THETAS = {"sliding_attention": "sliding_rope_theta", "full_attention": "full_rope_theta"}
_FIXED: dict[str, Any] = {
    "attention_bias": False,
    "mlp_bias": False,
    "use_bias": False,
    "tie_word_embeddings": False,
    "attention_dropout": 0,
    "hidden_dropout": 0,
    "attention_output_gate_logit_scale_init": None,
    "rope_scaling": None,
    "hidden_act": "silu",
}
"""Keys that could ask for another model, with the one value that does not."""
_OUTDATED = re.compile(r"(torch_)?dtype|\w+_token_id|auto_map|transformers_version|projection_axes")
"""Keys that describe the files which came with a configuration, not those which will."""


def read_config(config: Mapping[str, Any], file: Path) -> tuple[LoopedSettings, dict[str, Any]]:
    """The settings, and the keys that they did not use."""
    unread = {key: value for key, value in config.items() if not _OUTDATED.fullmatch(key)}
    try:
        for key, allowed in _FIXED.items():
            if unread.get(key) not in (None, allowed):
                raise SettingsError(f"{key} is {unread[key]!r}, which the looped model does not do. Remove the key.")
        values = {key: unread.pop(key) for key in (*_SAME_NAME, "projection") if key in unread}
        if "max_position_embeddings" in unread:
            values["context_length"] = unread.pop("max_position_embeddings")
        values |= _read_layers(unread)
        values |= _read_rope(unread)
        settings = changed(LoopedSettings(), values)
        settings.check()
    except SettingsError as error:
        raise InputError(f"{file}: {error}") from error
    return settings, unread


def _read_layers(unread: dict[str, Any]) -> dict[str, Any]:
    types = convert(unread.pop("layer_types", None) or (), tuple[str, ...], "layer_types")
    parts = 2 if "mlp" in types else 1  # released files count an attention and its MLP as two layers

    def count(key: str, default: int) -> int:
        value = unread.pop(key, None)
        if value is None:
            value = default
        return convert(value, Count, key) // parts

    total = count("num_hidden_layers", 36)
    first = count("n_input_layers", 8)
    last = count("n_output_layers", 8)
    recurrent = count("n_recurrent_layers", parts * max(0, total - first - last))
    if first + recurrent + last != total:
        raise SettingsError(
            f"n_input_layers, n_recurrent_layers and n_output_layers add up to {parts * (first + recurrent + last)}, "
            f"and num_hidden_layers is {parts * total}. Make them agree."
        )
    return {
        "n_input_layers": first,
        "n_recurrent_layers": recurrent,
        "n_output_layers": last,
        "layer_types": types[::parts],
    }


def _read_rope(unread: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for kind, rope in convert(unread.pop("rope_parameters", None) or {}, dict[str, Any], "rope_parameters").items():
        if kind not in _THETAS or not _is_plain_rope(rope):
            raise SettingsError(
                f"rope_parameters.{kind} is {rope!r}. The looped model takes only a rope_theta and the rope_type "
                f'"default", for each of {" and ".join(_THETAS)}.'
            )
        if "rope_theta" in rope:
            values[_THETAS[kind]] = rope["rope_theta"]
    return values


def _is_plain_rope(rope: object) -> bool:
    if not isinstance(rope, dict):
        return False
    return rope.keys() <= {"rope_type", "rope_theta"} and rope.get("rope_type", "default") == "default"


def write_config(config: LoopedSettings, other_keys: Mapping[str, Any]) -> dict[str, Any]:
    """With attention and MLP counted apart, as released files have it."""
    layer_types = []
    for layer in range(config.layers):
        layer_types += [config.layer_type(layer), "mlp"]
    rope_parameters = {}
    for kind, key in _THETAS.items():
        if kind in layer_types:
            rope_parameters[kind] = {"rope_type": "default", "rope_theta": getattr(config, key)}
    return {
        **other_keys,
        "model_type": MODEL_TYPE,
        "architectures": ["DoryForCausalLM"],
        **{key: getattr(config, key) for key in _SAME_NAME},
        "max_position_embeddings": config.context_length,
        "num_hidden_layers": 2 * config.layers,
        "n_input_layers": 2 * config.n_input_layers,
        "n_recurrent_layers": 2 * config.n_recurrent_layers,
        "n_output_layers": 2 * config.n_output_layers,
        "layer_types": layer_types,
        "rope_parameters": rope_parameters,
    }


def own_names(weights: LazyStateDict, place: Path) -> LazyStateDict:
    """From any of the three schemes. An unknown name passes through, to be refused by name."""
    sources: dict[str, str] = {}
    for name in weights:
        own = _own_name(name)
        if own in sources:
            raise InputError(f"{place} holds {own} twice, as {sources[own]} and as {name}. Keep one.")
        sources[own] = name
    return {own: weights[name] for own, name in sources.items()}


def _own_name(name: str) -> str:
    match = re.fullmatch(r"backbone\.layers\.(\d+)\.(mixer\..+|attn_alpha|mlp_alpha)", name)
    if match:  # a released name: even layers are attention, and odd ones MLPs
        layer, is_mlp = divmod(int(match[1]), 2)
        if is_mlp:
            rest = match[2].replace("mixer", "mlp").replace("mlp_alpha", "lambda_2")
        else:
            rest = match[2].replace("mixer", "self_attn").replace("attn_alpha", "lambda_1")
        name = f"backbone.layers.{layer}.{rest}"
    name = name.replace("backbone.embeddings.", "model.embed_tokens.").replace("backbone.layers.", "model.layers.")
    return name.replace(".self_attn.g_proj.", ".self_attn.gate_proj.")


def released_name(name: str) -> str:
    match = re.fullmatch(r"model\.layers\.(\d+)\.(self_attn|mlp|lambda_1|lambda_2)(.*)", name)
    if not match:
        return name.replace("model.embed_tokens.", "backbone.embeddings.")
    layer, part, rest = match.groups()
    released_layer = 2 * int(layer)
    if part in ("mlp", "lambda_2"):
        released_layer += 1
    released_part = {"self_attn": "mixer", "mlp": "mixer", "lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}[part]
    if part == "self_attn":
        rest = rest.replace("gate_proj", "g_proj")
    return f"backbone.layers.{released_layer}.{released_part}{rest}"
