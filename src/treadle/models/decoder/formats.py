"""The native decoder as transformers stores it: GPT-2, Llama, Mistral, Qwen2 and Qwen3, in both directions."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Literal

import torch
from torch import Tensor

from treadle.errors import InputError, SettingsError, notice
from treadle.models.decoder.config import DecoderSettings
from treadle.models.weights import LazyStateDict, derived
from treadle.settings.values import changed, convert

OWN_TYPE = "treadle_decoder"
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}


class Unsupported(InputError):
    """A configuration asks for something that the native decoder does not do."""


# Keys that do not change what a causal model computes.
_INERT = re.compile(
    r"model_type|architectures|(torch_)?dtype|transformers.*|use_cache|\w+_token_id|_\w+|summary_\w+|n_ctx|id2label"
    r"|label2id|task_specific_params|pretraining_tp|is_llama_config|reorder_and_upcast_attn|gradient_checkpointing"
    r"|unsloth_\w+|format_version|return_dict|output_(attentions|hidden_states|past)|chunk_size_feed_forward"
)
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
_EMBEDDING = "model.embed_tokens.weight"
_GPT2_FIELDS = {
    "vocab_size": ("vocab_size", 50257),
    "n_positions": ("context_length", 1024),
    "n_embd": ("hidden_size", 768),
    "n_layer": ("num_hidden_layers", 12),
    "n_head": ("num_attention_heads", 12),
    "n_inner": ("intermediate_size", None),
    "activation_function": ("activation", "gelu_new"),
    "layer_norm_epsilon": ("norm_eps", 1e-5),
    "embd_pdrop": ("embed_dropout", 0.1),
    "attn_pdrop": ("attention_dropout", 0.1),
    "resid_pdrop": ("residual_dropout", 0.1),
    "tie_word_embeddings": ("tie_word_embeddings", True),
    "initializer_range": ("initializer_range", 0.02),
}
_LLAMA_FIELDS = {
    "vocab_size": ("vocab_size", 32000),
    "max_position_embeddings": ("context_length", 2048),
    "hidden_size": ("hidden_size", 4096),
    "num_hidden_layers": ("num_hidden_layers", 32),
    "num_attention_heads": ("num_attention_heads", 32),
    "num_key_value_heads": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "intermediate_size": ("intermediate_size", 11008),
    "hidden_act": ("activation", "silu"),
    "rms_norm_eps": ("norm_eps", 1e-6),
    "attention_dropout": ("attention_dropout", 0.0),
    "tie_word_embeddings": ("tie_word_embeddings", False),
    "initializer_range": ("initializer_range", 0.02),
}
_QWEN_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 32768, "intermediate_size": 22016}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"max_position_embeddings": 131072, "intermediate_size": 14336, "num_key_value_heads": 8},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}
_LAYER_KIND = Literal["full_attention", "sliding_attention"]
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_GPT2_NAMES = {
    "model.embed_tokens": "wte",
    "model.embed_positions": "wpe",
    "model.norm": "ln_f",
    "model.layers": "h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.o_proj": "attn.c_proj",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}


def read_config(stored: Mapping[str, Any]) -> DecoderSettings:
    """Every key is honoured, known to be inert, or grounds for `Unsupported`."""
    family = stored["model_type"]
    left = _FAMILY_DEFAULTS.get(family, {}) | {key: value for key, value in stored.items() if not _INERT.fullmatch(key)}
    if family == OWN_TYPE:
        return changed(DecoderSettings(), left)
    fields = _GPT2_FIELDS if family == "gpt2" else _LLAMA_FIELDS
    values = {name: left.pop(key, default) for key, (name, default) in fields.items()}
    values |= {"init": "normal", "head_bias": False}
    if values["activation"] == "gelu_pytorch_tanh":
        values["activation"] = "gelu_new"
    if values["activation"] not in ("relu", "relu2", "gelu", "gelu_new", "silu"):
        raise Unsupported(f"the activation {values['activation']!r}")
    if family == "gpt2":
        values["qkv_bias"] = True
        if not left.pop("scale_attn_weights", True):
            raise Unsupported("scale_attn_weights = false")
    else:
        layers = changed(DecoderSettings(), values).num_hidden_layers
        values |= _read_llama(family, left, layers) | _read_rope(left)
    if asked := [f"{key} = {value!r}" for key, value in left.items() if value not in (None, False)]:
        raise Unsupported(", ".join(asked))
    return changed(DecoderSettings(), values)


def _read_llama(family: str, left: dict[str, Any], layers: int) -> dict[str, Any]:
    bias = family in ("llama", "qwen3") and left.pop("attention_bias", False)
    values = {"norm": "rms", "positions": "rotary", "gated_mlp": True, "qk_norm": family == "qwen3", "out_bias": bias}
    values |= {"qkv_bias": bias or family == "qwen2", "mlp_bias": family == "llama" and left.pop("mlp_bias", False)}
    if family == "llama":
        return values
    window = left.pop("sliding_window", 4096)
    if family == "mistral":
        return values | {"sliding_window": window}
    first_sliding = convert(left.pop("max_window_layers", 28), int, "max_window_layers")
    kinds = convert(left.pop("layer_types", None) or (), tuple[_LAYER_KIND, ...], "layer_types")
    if kinds and len(kinds) != layers:
        raise SettingsError(f"layer_types has {len(kinds)} entries. Give one for each of the {layers} layers.")
    if not left.pop("use_sliding_window", False) or window is None:
        if "sliding_attention" in kinds:
            raise Unsupported("layer_types with sliding layers but no window")
        return values
    full = [n for n in range(layers) if (kinds[n] == "full_attention" if kinds else n < first_sliding)]
    return values | {"sliding_window": window, "full_attention_layers": full}


def _read_rope(left: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": left.pop("rope_theta", 10000.0)}
    for key in ("rope_parameters", "rope_scaling"):
        rope |= convert(left.pop(key, None) or {}, dict, key)
    values, kind = {"rope_theta": rope.pop("rope_theta")}, rope.pop("rope_type", rope.pop("type", "default"))
    if kind == "llama3" and rope.keys() == set(_LLAMA3_KEYS):
        return values | {"rope_llama3": [rope[key] for key in _LLAMA3_KEYS]}
    if kind != "default" or rope:
        raise Unsupported(f"rope_type = {kind!r} with {rope} in rope_scaling or rope_parameters")
    return values


def from_transformers(family: str, config: DecoderSettings, stored: LazyStateDict) -> LazyStateDict:
    """Stored tensors under the decoder's names. Unknown ones pass through, to be refused by name."""
    weights = {name: read for name, read in stored.items() if not _BUFFER.fullmatch(name)}
    weights = _from_gpt2(weights) if family == "gpt2" else weights
    if config.tie_word_embeddings and (head := weights.pop("lm_head.weight", None)):
        # Writers keep either name of a tied pair, or both.
        weights[_EMBEDDING] = derived(_tied, weights.get(_EMBEDDING, head), head)
    return weights


def _tied(embedding: Tensor, head: Tensor) -> Tensor:
    if not torch.equal(embedding, head):
        raise InputError(
            "config.json sets tie_word_embeddings, but lm_head.weight differs from the embedding. Set it to false."
        )
    return embedding


def _from_gpt2(stored: LazyStateDict) -> LazyStateDict:
    weights = {}
    for name, read in stored.items():
        name = name.removeprefix("transformer.")
        read = derived(Tensor.t, read) if name.startswith("h.") else read  # GPT-2's matrices are [in, out]
        for ours, theirs in _GPT2_NAMES.items():
            name = re.sub(rf"(?<![^.]){re.escape(theirs)}\.", f"{ours}.", name)
        if "attn.c_attn" not in name:
            weights[name] = read
            continue
        for index, part in enumerate("qkv"):
            third = derived(lambda fused, index=index: fused.chunk(3)[index], read)
            weights[name.replace("attn.c_attn", f"self_attn.{part}_proj")] = third
    return weights


def to_transformers(config: DecoderSettings, weights: LazyStateDict) -> tuple[dict[str, Any], LazyStateDict]:
    """In the first family whose configuration reads back as this model; else in treadle's own form."""
    for family, architecture in ARCHITECTURES.items():
        stored = {"model_type": family, "architectures": [architecture], **_write_config(family, config)}
        # GPT-2 takes a missing query, key and value bias as zeros, and folds a head's bias into its last norm.
        wanted = replace(config, qkv_bias=True, head_bias=False) if family == "gpt2" else config
        if _meaning(read_config(stored)) == _meaning(wanted):
            return stored, _to_gpt2(config, weights) if family == "gpt2" else weights
    notice("transformers has no architecture with these model settings, so only treadle can load this model folder.")
    return {"model_type": OWN_TYPE, **asdict(config)}, weights


def _meaning(c: DecoderSettings) -> tuple[DecoderSettings, list[int | None]]:
    """What decides a trained model's outputs."""
    sizes: dict[str, Any] = {"head_dim": c.head_size, "num_key_value_heads": c.key_value_heads}
    sizes |= {"intermediate_size": c.inner_size, "sliding_window": None, "full_attention_layers": ()}
    plain = replace(c, init="normal", embed_dropout=0, residual_dropout=0, **sizes)
    return plain, [c.window(layer) for layer in range(c.num_hidden_layers)]


def _write_config(family: str, c: DecoderSettings) -> dict[str, Any]:
    c = replace(c, head_dim=c.head_size, num_key_value_heads=c.key_value_heads, intermediate_size=c.inner_size)
    stored = {key: getattr(c, name) for key, (name, _) in (_GPT2_FIELDS if family == "gpt2" else _LLAMA_FIELDS).items()}
    if family == "gpt2":
        return stored
    scaling = c.rope_llama3 and {"rope_type": "llama3", **dict(zip(_LLAMA3_KEYS, c.rope_llama3, strict=True))}
    stored |= {"rope_theta": c.rope_theta, "rope_scaling": scaling}  # the spelling that every version reads
    if family in ("llama", "qwen3"):
        stored["attention_bias"] = c.qkv_bias
    if family == "llama":
        return stored | {"mlp_bias": c.mlp_bias}
    stored["sliding_window"] = c.sliding_window
    if family == "mistral":
        return stored
    kinds = ["sliding_attention" if c.window(n) else "full_attention" for n in range(c.num_hidden_layers)]
    return stored | {"use_sliding_window": c.sliding_window is not None, "layer_types": kinds}


def _to_gpt2(config: DecoderSettings, weights: LazyStateDict) -> LazyStateDict:
    weights, width = dict(weights), config.hidden_size
    if config.head_bias:
        parts = [weights[name] for name in ("lm_head.weight", "model.norm.weight", "model.norm.bias")]
        weights["lm_head.weight"] = derived(_fold_head, *parts, weights.pop("lm_head.bias"))
        weights["model.norm.weight"] = weights["model.norm.bias"] = derived(torch.ones_like, parts[1])
    for layer in range(config.num_hidden_layers):
        for kind in ("weight", "bias"):
            names = [f"model.layers.{layer}.self_attn.{part}_proj.{kind}" for part in "qkv"]
            thirds = [weights.pop(name, lambda: torch.zeros(width)) for name in names]
            weights[f"model.layers.{layer}.attn.c_attn.{kind}"] = derived(lambda *t: torch.cat(t), *thirds)
    stored = {}
    for name, read in weights.items():
        for ours, theirs in _GPT2_NAMES.items():
            name = name.replace(ours, theirs)
        read = derived(Tensor.t, read) if name.startswith("h.") else read
        stored[name if name.startswith("lm_head") else f"transformer.{name}"] = read
    return stored


def _fold_head(head: Tensor, gain: Tensor, shift: Tensor, bias: Tensor) -> Tensor:
    """A head without bias, for a last norm of gain 1 and bias 1. It is exact because a normalised vector sums to 0."""

    def fold(rows: Tensor, biases: Tensor) -> Tensor:
        scaled, constant = rows.double() * gain, rows.double() @ shift.double() + biases
        return (scaled - scaled.mean(1, keepdim=True) + constant[:, None] / rows.shape[1]).to(head.dtype)

    return torch.cat(list(map(fold, head.split(1024), bias.split(1024))))  # in pieces, as float64 copies are large
