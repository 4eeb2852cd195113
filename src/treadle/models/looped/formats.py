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
_SAME = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("n_recurrent_loops", "sliding_window", "initializer_range", "ngpt_alpha_init"),
)
_THETAS = {"sliding_attention": "sliding_rope_theta", "full_attention": "full_rope_theta"}
_FIXED: dict[str, Any] = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "tie_word_embeddings"), False),
    **dict.fromkeys(("attention_dropout", "hidden_dropout"), 0),
    **dict.fromkeys(("attention_output_gate_logit_scale_init", "rope_scaling")),
    "hidden_act": "silu",
}
"""Keys that could ask for another model, with the one value that does not."""
_OUTDATED = re.compile(r"(torch_)?dtype|\w+_token_id|auto_map|transformers_version|projection_axes")
"""Keys that describe the files which came with a configuration, not those which will."""


def read_config(stored: Mapping[str, Any], file: Path) -> tuple[LoopedSettings, dict[str, Any]]:
    """The settings, and the keys that they did not use."""
    left = {key: value for key, value in stored.items() if not _OUTDATED.fullmatch(key)}
    try:
        for key, only in _FIXED.items():
            if left.get(key) not in (None, only):
                raise SettingsError(f"{key} is {left[key]!r}, which the looped model does not do. Remove the key.")
        values = {key: left.pop(key) for key in (*_SAME, "projection") if key in left}
        if "max_position_embeddings" in left:
            values["context_length"] = left.pop("max_position_embeddings")
        settings = changed(LoopedSettings(), values | _read_layers(left) | _read_rope(left))
        settings.check()
    except SettingsError as error:
        raise InputError(f"{file}: {error}") from error
    return settings, left


def _read_layers(left: dict[str, Any]) -> dict[str, Any]:
    types = convert(left.pop("layer_types", None) or (), tuple[str, ...], "layer_types")
    parts = 2 if "mlp" in types else 1  # released files count an attention and its MLP as two layers

    def count(key: str, default: int) -> int:
        value = left.pop(key, None)
        return convert(default if value is None else value, Count, key) // parts

    total, first, last = count("num_hidden_layers", 36), count("n_input_layers", 8), count("n_output_layers", 8)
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


def _read_rope(left: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for kind, rope in convert(left.pop("rope_parameters", None) or {}, dict[str, Any], "rope_parameters").items():
        plain = isinstance(rope, dict) and {"rope_type": "default", **rope, "rope_theta": 0}
        if kind not in _THETAS or plain != {"rope_type": "default", "rope_theta": 0}:
            raise SettingsError(
                f"rope_parameters.{kind} is {rope!r}. The looped model takes only a rope_theta and the rope_type "
                f'"default", for each of {" and ".join(_THETAS)}.'
            )
        if "rope_theta" in rope:
            values[_THETAS[kind]] = rope["rope_theta"]
    return values


def write_config(c: LoopedSettings, other_keys: Mapping[str, Any]) -> dict[str, Any]:
    """With attention and MLP counted apart, as released files have it."""
    types = [c.layer_type(layer) for layer in range(c.layers)]
    return {
        **other_keys,
        "model_type": MODEL_TYPE,
        "architectures": ["DoryForCausalLM"],
        **{key: getattr(c, key) for key in _SAME},
        "max_position_embeddings": c.context_length,
        "num_hidden_layers": 2 * c.layers,
        **{key: 2 * getattr(c, key) for key in ("n_input_layers", "n_recurrent_layers", "n_output_layers")},
        "layer_types": [part for kind in types for part in (kind, "mlp")],
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": getattr(c, key)}
            for kind, key in _THETAS.items()
            if kind in types
        },
    }


def own_names(stored: LazyStateDict, place: Path) -> LazyStateDict:
    """From any of the three schemes. An unknown name passes through, to be refused by name."""
    sources: dict[str, str] = {}
    for name in stored:
        if (first := sources.setdefault(own := _own_name(name), name)) != name:
            raise InputError(f"{place} holds {own} twice, as {first} and as {name}. Keep one.")
    return {own: stored[name] for own, name in sources.items()}


def _own_name(name: str) -> str:
    if found := re.fullmatch(r"backbone\.layers\.(\d+)\.(mixer\..+|attn_alpha|mlp_alpha)", name):
        layer, is_mlp = divmod(int(found[1]), 2)
        rest = found[2].replace("mixer", ("self_attn", "mlp")[is_mlp])
        rest = rest.replace(("attn_alpha", "mlp_alpha")[is_mlp], f"lambda_{1 + is_mlp}")
        name = f"backbone.layers.{layer}.{rest}"
    name = name.replace("backbone.embeddings.", "model.embed_tokens.").replace("backbone.layers.", "model.layers.")
    return name.replace(".self_attn.g_proj.", ".self_attn.gate_proj.")


def released_name(name: str) -> str:
    if not (found := re.fullmatch(r"model\.layers\.(\d+)\.(self_attn|mlp|lambda_1|lambda_2)(.*)", name)):
        return name.replace("model.embed_tokens.", "backbone.embeddings.")
    layer, part, rest = found.groups()
    half = {"self_attn": "mixer", "mlp": "mixer", "lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}[part]
    rest = rest.replace("gate_proj", "g_proj") if part == "self_attn" else rest
    return f"backbone.layers.{2 * int(layer) + (part in ('mlp', 'lambda_2'))}.{half}{rest}"
