"""The decoder's settings and tensors, as one of llama.cpp's architectures has them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor

from treadle.errors import notice
from treadle.models.base import Model
from treadle.models.changed import Changed
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.formats import to_transformers
from treadle.models.decoder.model import Decoder
from treadle.models.weights import LazyStateDict, lazy_apply
from treadle.ops.layers import rotary_frequencies

_LIKE_LLAMA = {"norm": "rms", "gated_mlp": True, "activation": "silu", "head_bias": False}
_LIKE_GPT2 = {
    "norm": "layer",
    "gated_mlp": False,
    "activation": "gelu_new",
    "qk_norm": False,
    "out_bias": True,
    "mlp_bias": True,
    "sliding_window": None,
}
_LIKE_QWEN3 = {"qkv_bias": False, "out_bias": False, "mlp_bias": False, "rope_llama3": None}
_VOCABULARY_TENSORS = ("token_embd.weight", "output.weight")


def is_native(model: Model) -> TypeGuard[Decoder]:
    return isinstance(model, Decoder) and not isinstance(model, Changed) and model.task == "decoder"


def obstacles(config: DecoderSettings) -> Iterator[str]:
    """The settings for which llama.cpp has no architecture."""
    if config.positions == "learned":
        needed: dict[str, Any] = _LIKE_GPT2
        if config.key_value_heads != config.num_attention_heads or not _heads_fill_width(config):
            yield "its heads do not divide its width as GPT-2's do"
    elif config.qk_norm:
        needed = _LIKE_LLAMA | _LIKE_QWEN3
    else:
        needed = _LIKE_LLAMA
    for key, value in needed.items():
        if getattr(config, key) != value:
            yield f"model.{key} is {getattr(config, key)} and would have to be {value}"


def architecture_of(config: DecoderSettings) -> str:
    """llama.cpp runs Mistral as a Llama, and a Llama there may have any biases."""
    if config.positions == "learned":
        return "gpt2"
    if config.qk_norm:
        return "qwen3"
    has_qwen2_biases = config.qkv_bias and not config.out_bias and not config.mlp_bias
    if has_qwen2_biases and _heads_fill_width(config) and config.rope_llama3 is None:
        return "qwen2"
    return "llama"


def _heads_fill_width(config: DecoderSettings) -> bool:
    return config.head_size * config.num_attention_heads == config.hidden_size


def add_settings(writer: Any, config: DecoderSettings, vocab_size: int) -> None:
    writer.add_vocab_size(vocab_size)
    writer.add_context_length(_context_length(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.inner_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.key_value_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    if config.positions == "learned":
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_theta)


def _context_length(config: DecoderSettings) -> int:
    assert config.context_length is not None
    windows = [config.window(layer) or config.context_length for layer in range(config.num_hidden_layers)]
    if min(windows) >= config.context_length:
        return config.context_length
    notice(f"llama.cpp has no sliding window for this architecture, so the file's context is {min(windows):,} tokens.")
    return min(windows)


def gguf_tensors(model: Decoder, weights: LazyStateDict, vocab_size: int) -> LazyStateDict:
    """Under llama.cpp's names. Rows past `vocab_size` are padding, which treadle never generates, and are left out."""
    import gguf

    config = model.config
    architecture = architecture_of(config)
    if architecture == "gpt2":
        weights = _as_gpt2(config, weights)
    architectures = {name: known for known, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[architecture], config.num_hidden_layers)

    tensors = {}
    for own_name, read in weights.items():
        name = names.get_name(own_name, try_suffixes=(".weight", ".bias"))
        assert name is not None, own_name
        if name in _VOCABULARY_TENSORS:
            read = lazy_apply(lambda matrix: matrix[:vocab_size], read)
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            read = lazy_apply(partial(_interleave_pairs, config.head_size), read)
        tensors[name] = read
    if config.rope_llama3 is not None:
        tensors["rope_freqs.weight"] = partial(_rope_divisors, model)
    return tensors


def _as_gpt2(config: DecoderSettings, weights: LazyStateDict) -> LazyStateDict:
    """With joined attention matrices and no bias on the head. Unlike transformers, llama.cpp keeps them [out, in]."""
    _, weights = to_transformers(config, weights)
    for name, read in weights.items():
        if name.startswith("transformer.h."):
            weights[name] = lazy_apply(Tensor.t, read)
    return weights


def _interleave_pairs(head_size: int, tensor: Tensor) -> Tensor:
    """treadle rotates channels j and j + E/2 of a head together, and llama.cpp's Llama 2j and 2j + 1."""
    halves = tensor.unflatten(0, (-1, 2, head_size // 2))  # [heads, 2, E/2, ...]
    return halves.transpose(1, 2).reshape(tensor.shape)


def _rope_divisors(model: Decoder) -> Tensor:
    cpu = torch.device("cpu")
    return rotary_frequencies(model.config.head_size // 2, model.config.rope_theta, cpu) / model.frequencies(cpu)
