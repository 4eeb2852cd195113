"""The native decoder as transformers stores it: GPT-2, Llama, Mistral, Qwen2 and Qwen3, in both directions."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Literal

import torch
from torch import Tensor

from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError, notice
from treadle.models.decoder.config import DecoderSettings
from treadle.models.weights import LazyStateDict, lazy_apply, lazy_cat, lazy_chunks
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
# From a key of config.json to the decoder's setting, and to transformers' default for it.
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


def read_config(hf_config: Mapping[str, Any]) -> DecoderSettings:
    """Every key is honoured, known to be inert, or grounds for `Unsupported`."""
    family = hf_config["model_type"]
    # Each key is popped where it is honoured, so those that remain at the end are the unknown ones.
    unread = {key: value for key, value in hf_config.items() if not _INERT.fullmatch(key)}
    unread = _FAMILY_DEFAULTS.get(family, {}) | unread
    if family == OWN_TYPE:
        return changed(DecoderSettings(), unread)
    values = {name: unread.pop(key, default) for key, (name, default) in _fields(family).items()}
    values |= {"init": "normal", "head_bias": False}
    if values["activation"] == "gelu_pytorch_tanh":
        values["activation"] = "gelu_new"
    if values["activation"] not in ("relu", "relu2", "gelu", "gelu_new", "silu"):
        raise Unsupported(f"the activation {values['activation']!r}")
    if family == "gpt2":
        values["qkv_bias"] = True
        if not unread.pop("scale_attn_weights", True):
            raise Unsupported("scale_attn_weights = false")
    else:
        layers = changed(DecoderSettings(), values).num_hidden_layers  # which checks that it is a number
        values |= _read_llama(family, unread)
        values |= _read_windows(family, unread, layers)
        values |= _read_rope(unread)
    unknown = [f"{key} = {value!r}" for key, value in unread.items() if value not in (None, False)]
    if unknown:
        raise Unsupported(", ".join(unknown))
    return changed(DecoderSettings(), values)


def _fields(family: str) -> Mapping[str, tuple[str, Any]]:
    return _GPT2_FIELDS if family == "gpt2" else _LLAMA_FIELDS


def _read_llama(family: str, unread: dict[str, Any]) -> dict[str, Any]:
    """What Llama, Mistral and Qwen have in common, and their biases."""
    attention_bias = False
    if family in ("llama", "qwen3"):
        attention_bias = unread.pop("attention_bias", False)
    mlp_bias = False
    if family == "llama":
        mlp_bias = unread.pop("mlp_bias", False)
    return {
        "norm": "rms",
        "positions": "rotary",
        "gated_mlp": True,
        "qk_norm": family == "qwen3",
        "out_bias": attention_bias,
        "qkv_bias": attention_bias or family == "qwen2",
        "mlp_bias": mlp_bias,
    }


def _read_windows(family: str, unread: dict[str, Any], layers: int) -> dict[str, Any]:
    if family == "llama":
        return {}
    window = unread.pop("sliding_window", 4096)
    if family == "mistral":
        return {"sliding_window": window}
    first_sliding = convert(unread.pop("max_window_layers", 28), int, "max_window_layers")
    kinds = convert(unread.pop("layer_types", None) or (), tuple[_LAYER_KIND, ...], "layer_types")
    if kinds and len(kinds) != layers:
        raise SettingsError(f"layer_types has {len(kinds)} entries. Give one for each of the {layers} layers.")
    if not unread.pop("use_sliding_window", False) or window is None:
        if "sliding_attention" in kinds:
            raise Unsupported("layer_types with sliding layers but no window")
        return {}
    if kinds:
        full = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
    else:
        full = list(range(min(first_sliding, layers)))
    return {"sliding_window": window, "full_attention_layers": full}


def _read_rope(unread: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": unread.pop("rope_theta", 10000.0)}
    for key in ("rope_parameters", "rope_scaling"):
        rope |= convert(unread.pop(key, None) or {}, dict, key)
    values = {"rope_theta": rope.pop("rope_theta")}
    kind = rope.pop("type", "default")  # the older spelling
    kind = rope.pop("rope_type", kind)
    if kind == "llama3" and rope.keys() == set(_LLAMA3_KEYS):
        return values | {"rope_llama3": [rope[key] for key in _LLAMA3_KEYS]}
    if kind != "default" or rope:
        raise Unsupported(f"rope_type = {kind!r} with {rope} in rope_scaling or rope_parameters")
    return values


def from_transformers(family: str, config: DecoderSettings, hf_weights: LazyStateDict) -> LazyStateDict:
    """transformers' tensors under the decoder's names. Unknown ones pass through, to be refused by name."""
    weights = {name: read for name, read in hf_weights.items() if not _BUFFER.fullmatch(name)}
    if family == "gpt2":
        weights = _from_gpt2(weights)
    if config.tie_word_embeddings and "lm_head.weight" in weights:
        # A file may hold a tied pair under either name, or under both.
        head = weights.pop("lm_head.weight")
        weights[_EMBEDDING] = lazy_apply(_tied, weights.get(_EMBEDDING, head), head)
    return weights


def _tied(embedding: Tensor, head: Tensor) -> Tensor:
    if not torch.equal(embedding, head):
        raise InputError(
            "config.json sets tie_word_embeddings, but lm_head.weight differs from the embedding. Set it to false."
        )
    return embedding


def _from_gpt2(hf_weights: LazyStateDict) -> LazyStateDict:
    weights = {}
    for name, read in hf_weights.items():
        name = name.removeprefix("transformer.")
        if name.startswith("h."):
            read = lazy_apply(Tensor.t, read)  # GPT-2's matrices are [in, out]
        for ours, theirs in _GPT2_NAMES.items():
            name = re.sub(rf"(?<![^.]){re.escape(theirs)}\.", f"{ours}.", name)  # only whole parts of a name
        if "attn.c_attn" in name:
            for part, third in zip("qkv", lazy_chunks(read, 3), strict=True):
                weights[name.replace("attn.c_attn", f"self_attn.{part}_proj")] = third
        else:
            weights[name] = read
    return weights


def to_transformers(
    config: DecoderSettings, weights: LazyStateDict, tokenizer: Tokenizer | None = None
) -> tuple[dict[str, Any], LazyStateDict]:
    """In the first family whose configuration reads back as this model; else in treadle's own form."""
    for family, architecture in ARCHITECTURES.items():
        hf_config = {"model_type": family, "architectures": [architecture], **_write_config(family, config)}
        read_back = _canonical(read_config(hf_config))
        if family == "gpt2":
            # GPT-2 takes a missing query, key and value bias as zeros, and folds a head's bias into its last norm.
            if read_back == _canonical(replace(config, qkv_bias=True, head_bias=False)):
                return hf_config, _to_gpt2(config, weights)
        elif read_back == _canonical(config):
            if family == "qwen2" and tokenizer is not None and not tokenizer.splits_as_qwen2():
                # transformers would tokenize by Qwen's rules. A Llama with these biases is the same model.
                return to_transformers(replace(config, out_bias=True), _with_zero_out_bias(config, weights))
            return hf_config, weights
    notice("transformers has no architecture with these model settings, so only treadle can load this model folder.")
    return {"model_type": OWN_TYPE, **asdict(config)}, weights


def _with_zero_out_bias(config: DecoderSettings, weights: LazyStateDict) -> LazyStateDict:
    zeros = lazy_apply(torch.zeros_like, weights["model.norm.weight"])
    names = [f"model.layers.{layer}.self_attn.o_proj.bias" for layer in range(config.num_hidden_layers)]
    return weights | dict.fromkeys(names, zeros)


def _canonical(config: DecoderSettings) -> tuple[DecoderSettings, list[int | None]]:
    """A form that is equal for two configurations if they give the same outputs from the same trained weights."""
    windows = [config.window(layer) for layer in range(config.num_hidden_layers)]
    rest = replace(
        _with_sizes(config),
        init="normal",
        embed_dropout=0,
        residual_dropout=0,
        sliding_window=None,
        full_attention_layers=(),
    )
    return rest, windows


def _with_sizes(config: DecoderSettings) -> DecoderSettings:
    """With the sizes that were left to their defaults written out."""
    return replace(
        config,
        head_dim=config.head_size,
        num_key_value_heads=config.key_value_heads,
        intermediate_size=config.inner_size,
    )


def _write_config(family: str, config: DecoderSettings) -> dict[str, Any]:
    config = _with_sizes(config)
    hf_config = {key: getattr(config, name) for key, (name, _) in _fields(family).items()}
    if family == "gpt2":
        return hf_config
    # rope_theta and rope_scaling are the spelling that every version of transformers reads.
    hf_config["rope_theta"] = config.rope_theta
    hf_config["rope_scaling"] = None
    if config.rope_llama3:
        hf_config["rope_scaling"] = {"rope_type": "llama3", **dict(zip(_LLAMA3_KEYS, config.rope_llama3, strict=True))}
    if family in ("llama", "qwen3"):
        hf_config["attention_bias"] = config.qkv_bias
    if family == "llama":
        hf_config["mlp_bias"] = config.mlp_bias
    else:
        hf_config["sliding_window"] = config.sliding_window
    if family in ("qwen2", "qwen3"):
        windows = [config.window(layer) for layer in range(config.num_hidden_layers)]
        hf_config["use_sliding_window"] = config.sliding_window is not None
        hf_config["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
    return hf_config


def _to_gpt2(config: DecoderSettings, weights: LazyStateDict) -> LazyStateDict:
    weights = dict(weights)
    if config.head_bias:
        norm_weight = weights["model.norm.weight"]
        norm_bias = weights["model.norm.bias"]
        head_bias = weights.pop("lm_head.bias")
        weights["lm_head.weight"] = lazy_apply(_fold_head, weights["lm_head.weight"], norm_weight, norm_bias, head_bias)
        if "score.weight" in weights:  # a classifier's head reads the same norm
            score = weights["score.weight"]
            no_bias = lazy_apply(lambda matrix: matrix.new_zeros(len(matrix)), score)
            weights["score.weight"] = lazy_apply(_fold_head, score, norm_weight, norm_bias, no_bias)
        weights["model.norm.weight"] = lazy_apply(torch.ones_like, norm_weight)
        weights["model.norm.bias"] = lazy_apply(torch.ones_like, norm_weight)

    def zero_bias() -> Tensor:
        return torch.zeros(config.hidden_size)

    for layer in range(config.num_hidden_layers):
        for kind in ("weight", "bias"):
            thirds = [weights.pop(f"model.layers.{layer}.self_attn.{part}_proj.{kind}", zero_bias) for part in "qkv"]
            weights[f"model.layers.{layer}.attn.c_attn.{kind}"] = lazy_cat(thirds)

    hf_weights = {}
    for name, read in weights.items():
        for ours, theirs in _GPT2_NAMES.items():
            name = name.replace(ours, theirs)
        if name.startswith("h."):
            read = lazy_apply(Tensor.t, read)
        if not name.startswith(("lm_head", "score")):
            name = f"transformer.{name}"
        hf_weights[name] = read
    return hf_weights


def _fold_head(head: Tensor, scale: Tensor, shift: Tensor, head_bias: Tensor) -> Tensor:
    """A head without bias that takes in the last norm's weight and bias, `scale` and `shift`, which both become 1.

    It is exact because a normalised vector sums to 0.
    """
    pieces = []
    for rows, biases in zip(head.split(1024), head_bias.split(1024), strict=True):  # float64 copies are large
        scaled = rows.double() * scale
        constant = rows.double() @ shift.double() + biases
        folded = scaled - scaled.mean(1, keepdim=True) + constant[:, None] / rows.shape[1]
        pieces.append(folded.to(head.dtype))
    return torch.cat(pieces)
