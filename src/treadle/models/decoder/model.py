"""The dense decoder. B rows, T slots, D width. Parameter names are Llama's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.errors import InputError, SettingsError
from treadle.models.base import Flops, Output, PipelineModel, attention_flops, run_blocks
from treadle.models.cache import Cache
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.formats import OWN_TYPE, from_transformers, read_config, to_transformers
from treadle.models.folder import LoadOptions
from treadle.models.parameters import Embedding, LayerNorm, Linear, RMSNorm, Role, constant, normal, uniform
from treadle.models.weights import LazyStateDict, read_weights, write_weights
from treadle.ops.attention import Mask, attend
from treadle.ops.layers import Rotation, rotary_frequencies, rotate, swiglu
from treadle.ops.loss import Head
from treadle.ops.prefix import SharedPrefix, find_sharing
from treadle.ops.profiling import profile_range
from treadle.storage.files import write_json

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Context(NamedTuple):
    masks: dict[int | None, Mask]
    """By window."""
    rotation: Rotation | None
    cache: Cache | None
    sharing: SharedPrefix | None = None
    """If set, the blocks run on the batch's distinct tokens."""


class Attention(nn.Module):
    def __init__(self, config: DecoderSettings, layer: int) -> None:
        super().__init__()
        self.config, self.window = config, config.window(layer)
        width, size = config.hidden_size, config.head_size
        self.q_proj = _linear(config, width, config.num_attention_heads * size, config.qkv_bias)
        self.k_proj = _linear(config, width, config.key_value_heads * size, config.qkv_bias)
        self.v_proj = _linear(config, width, config.key_value_heads * size, config.qkv_bias)
        self.o_proj = _linear(config, config.num_attention_heads * size, width, config.out_bias, output=True)
        if config.qk_norm:
            self.q_norm, self.k_norm = RMSNorm(size, config.norm_eps), RMSNorm(size, config.norm_eps)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        heads = (-1, self.config.head_size)
        q, k, v = (project(x).unflatten(-1, heads) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if context.rotation is not None:
            q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        if context.cache is not None:
            k, v = context.cache.extend((self, "k"), k), context.cache.extend((self, "v"), v)
        if (sharing := context.sharing) is not None:
            q, k, v = map(sharing.expand, (q, k, v))
        mixed = attend(q, k, v, context.masks[self.window], dropout=self.config.attention_dropout * self.training)
        return self.o_proj((mixed if sharing is None else sharing.compact(mixed)).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: DecoderSettings) -> None:
        super().__init__()
        self.config = config
        width, inner = config.hidden_size, config.inner_size
        if config.gated_mlp:
            self.gate_proj = _linear(config, width, inner, config.mlp_bias)
        self.up_proj = _linear(config, width, inner, config.mlp_bias)
        self.down_proj = _linear(config, inner, width, config.mlp_bias, output=True)

    def forward(self, x: Tensor) -> Tensor:
        activate, up = ACTIVATIONS[self.config.activation], self.up_proj(x)
        if not self.config.gated_mlp:
            return self.down_proj(activate(up))
        gate = self.gate_proj(x)
        return self.down_proj(swiglu(gate, up) if activate is F.silu else activate(gate) * up)


class Block(nn.Module):
    def __init__(self, config: DecoderSettings, layer: int) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = _norm(config), Attention(config, layer)
        self.post_attention_layernorm, self.mlp = _norm(config), MLP(config)
        self.dropout = config.residual_dropout

    def forward(self, x: Tensor, context: Context) -> Tensor:
        with profile_range("attention"):
            x = x + F.dropout(self.self_attn(self.input_layernorm(x), context), self.dropout, self.training)
        return x + F.dropout(self.mlp(self.post_attention_layernorm(x)), self.dropout, self.training)


class Body(nn.Module):
    def __init__(self, config: DecoderSettings, vocab_size: int) -> None:
        super().__init__()
        init = normal(1.0 if config.init == "torch" else config.initializer_range)
        self.embed_tokens = Embedding(vocab_size, config.hidden_size, init)
        if config.positions == "learned":
            assert config.context_length is not None
            self.embed_positions = Embedding(config.context_length, config.hidden_size, init)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = _norm(config)


class Decoder(PipelineModel):
    stateless = True

    def __init__(self, config: DecoderSettings) -> None:
        super().__init__()
        config.check()
        assert config.vocab_size is not None
        self.config, self.vocab_size, self.context_length = config, config.vocab_size, config.context_length
        self.model = Body(config, config.vocab_size)
        if not config.tie_word_embeddings:
            self.lm_head = _linear(config, config.hidden_size, config.vocab_size, config.head_bias, role=Role.HEAD)

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        c = self.config
        drops = self.training and (c.embed_dropout or c.attention_dropout or c.residual_dropout)
        sharing = find_sharing(batch) if batch.begin_alike and cache is None and not drops else None
        if sharing is None:
            return super().forward(batch, cache)
        distinct = replace(batch, tokens=sharing.compact(batch.tokens), positions=sharing.compact(batch.positions))
        context = self.context(distinct, None)._replace(sharing=sharing)
        hidden = run_blocks(self.blocks(), Output(self.enter(distinct)), context).hidden
        return Output(sharing.expand(self.leave(hidden)))

    def context(self, batch: Batch, cache: Cache | None) -> Context:
        config = self.config
        windows = {config.window(layer) for layer in range(config.num_hidden_layers)}
        rotation = Rotation(batch.positions, self._frequencies(batch.tokens)) if config.positions == "rotary" else None
        return Context({window: Mask(batch.documents, window=window) for window in windows}, rotation, cache)

    def enter(self, batch: Batch) -> Tensor:
        x = self.model.embed_tokens(batch.tokens)
        if self.config.positions == "learned":
            limit = len(self.model.embed_positions.weight)
            if batch.tokens.shape[1] > limit and batch.positions.max() >= limit:
                raise InputError(f"An input is longer than the model's {limit} positions. Shorten or split it.")
            x = x + self.model.embed_positions(batch.positions)
        return F.dropout(x, self.config.embed_dropout, self.training)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def leave(self, x: Tensor) -> Tensor:
        return self.model.norm(x)

    def head(self) -> Head:
        if self.config.tie_word_embeddings:
            return Head(self.model.embed_tokens.weight)
        return Head(self.lm_head.weight, self.lm_head.bias)

    def ends(self) -> tuple[Sequence[nn.Module], Sequence[nn.Module]]:
        embeddings = [module for module in self.model.children() if isinstance(module, Embedding)]
        return embeddings, [self.model.norm, embeddings[0] if self.config.tie_word_embeddings else self.lm_head]

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        c = self.config
        attention = 2 * c.head_size * (c.num_attention_heads + c.key_value_heads)
        matrices = c.hidden_size * (
            self.vocab_size + c.num_hidden_layers * (attention + (2 + c.gated_mlp) * c.inner_size)
        )
        windows = [c.window(layer) for layer in range(c.num_hidden_layers)]
        nominal, attended = attention_flops(seq_len, c.num_attention_heads, c.head_size, windows)
        return Flops(2 * matrices + nominal, 2 * matrices + attended)

    def write_config(self, folder: Path) -> None:
        write_json(folder / "config.json", {"model_type": OWN_TYPE, **asdict(self.config)})

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        config, weights = to_transformers(self.config, weights)
        write_json(folder / "config.json", config)
        write_weights(folder, weights)

    def _frequencies(self, like: Tensor) -> Tensor:
        frequencies = rotary_frequencies(self.config.head_size // 2, self.config.rope_theta, like.device)
        if self.config.rope_llama3 is None:
            return frequencies
        # Pairs that turn rarely within the original context slow down, those that turn often stay, the rest blend.
        factor, low, high, original_length = self.config.rope_llama3
        turns = original_length * frequencies / (2 * math.pi)
        return torch.lerp(frequencies / factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1))


def open_folder(folder: Path, config: Mapping[str, Any], options: LoadOptions) -> tuple[Decoder, LazyStateDict]:
    """Raises `Unsupported` if the configuration asks for something that this decoder does not do."""
    try:
        settings = read_config(config)
    except SettingsError as error:
        raise InputError(f"{folder / 'config.json'}: {error}") from error
    weights = from_transformers(config["model_type"], settings, read_weights(folder))
    return Decoder(options.adjust(settings, has_weights=bool(weights))), weights


def _norm(config: DecoderSettings) -> nn.Module:
    return (LayerNorm if config.norm == "layer" else RMSNorm)(config.hidden_size, config.norm_eps)


def _linear(
    config: DecoderSettings, inputs: int, outputs: int, bias: bool, output: bool = False, role: Role = Role.MATRIX
) -> Linear:
    if config.init == "torch":
        init = bias_init = uniform(inputs**-0.5)
    elif config.init == "normal":
        init, bias_init = normal(config.initializer_range), constant(0)
    else:
        init, bias_init = constant(0) if output else uniform(inputs**-0.5), constant(0)
    return Linear(inputs, outputs, init, role, bias_init if bias else None)
