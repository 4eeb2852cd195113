"""The dense decoder. Parameter names are Llama's.

B batch, T sequence length, D hidden size, H attention heads, G key and value heads, E head size.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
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
from treadle.models.folder import LoadOptions, read_tokenizer
from treadle.models.parameters import Embedding, LayerNorm, Linear, RMSNorm, Role, constant, normal, uniform
from treadle.models.projections import JointProjections
from treadle.models.sharing import shared_prefix
from treadle.models.weights import LazyStateDict, read_weights, write_weights
from treadle.ops.attention import Mask
from treadle.ops.layers import Rotation, rotary_frequencies, rotate, swiglu
from treadle.ops.loss import Head
from treadle.ops.prefix import SharedPrefix, attend_shared
from treadle.ops.profiling import profile_range
from treadle.storage.files import write_json

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class AttentionContext(NamedTuple):
    """What the blocks of one forward pass share."""

    masks: dict[int | None, Mask]
    """By sliding window. None is full attention."""
    rotation: Rotation | None
    """The angles of the rotary position embeddings (RoPE)."""
    cache: Cache | None
    prefix: SharedPrefix | None = None
    """If the documents share a prefix, the blocks run on the batch's U distinct tokens, as [1, U, D]."""

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        rotary: bool = True,
    ) -> Tensor:
        """Causal attention within each document. q [B, T, H, E]; k, v [B, T, G, E], where G divides H -> [B, T, H, E].

        It applies the model's rotary positions, and keeps `layer`'s keys and values in the KV cache.
        """
        if rotary and self.rotation is not None:
            q = rotate(q, self.rotation)
            k = rotate(k, self.rotation)
        if self.cache is not None:
            k = self.cache.extend((layer, "k"), k)
            v = self.cache.extend((layer, "v"), v)
        if window not in self.masks:  # a layer of the user's own, with a window that the config does not have
            other = next(iter(self.masks.values()))
            self.masks[window] = Mask(other.documents, window=window, starts=other.starts)
        return attend_shared(q, k, v, self.masks[window], self.prefix, scale=scale, dropout=dropout)


class Attention(JointProjections):
    joint = ("q_proj", "k_proj", "v_proj")

    def __init__(self, config: DecoderSettings, layer: int) -> None:
        super().__init__()
        self.config = config
        self.window = config.window(layer)
        width = config.hidden_size
        size = config.head_size
        self.q_proj = _linear(config, width, config.num_attention_heads * size, config.qkv_bias)
        self.k_proj = _linear(config, width, config.key_value_heads * size, config.qkv_bias)
        self.v_proj = _linear(config, width, config.key_value_heads * size, config.qkv_bias)
        self.o_proj = _linear(config, config.num_attention_heads * size, width, config.out_bias, output=True)
        if config.qk_norm:
            self.q_norm = RMSNorm(size, config.norm_eps)
            self.k_norm = RMSNorm(size, config.norm_eps)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        """x [B, T, D] -> [B, T, D]"""
        q, k, v = self.project(x)  # q_proj(x), k_proj(x) and v_proj(x)
        q = q.unflatten(-1, (-1, self.config.head_size))  # [B, T, H, E]
        k = k.unflatten(-1, (-1, self.config.head_size))  # [B, T, G, E]
        v = v.unflatten(-1, (-1, self.config.head_size))  # [B, T, G, E]
        if self.config.qk_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        dropout = self.config.attention_dropout if self.training else 0.0
        y = context.attend(self, q, k, v, window=self.window, dropout=dropout)  # [B, T, H, E]
        return self.o_proj(y.flatten(2))


class MLP(JointProjections):
    def __init__(self, config: DecoderSettings) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        inner = config.inner_size
        if config.gated_mlp:
            self.joint = ("gate_proj", "up_proj")
            self.gate_proj = _linear(config, width, inner, config.mlp_bias)
        self.up_proj = _linear(config, width, inner, config.mlp_bias)
        self.down_proj = _linear(config, inner, width, config.mlp_bias, output=True)

    def forward(self, x: Tensor) -> Tensor:
        """x [B, T, D] -> [B, T, D]"""
        activate = ACTIVATIONS[self.config.activation]
        if not self.config.gated_mlp:
            return self.down_proj(activate(self.up_proj(x)))
        gate, up = self.project(x)  # gate_proj(x) and up_proj(x)
        if self.config.activation == "silu":
            return self.down_proj(swiglu(gate, up))
        return self.down_proj(activate(gate) * up)


class Block(nn.Module):
    def __init__(self, config: DecoderSettings, layer: int) -> None:
        super().__init__()
        self.input_layernorm = _norm(config)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = _norm(config)
        self.mlp = MLP(config)
        self.dropout = config.residual_dropout

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        """x [B, T, D] -> [B, T, D]"""
        with profile_range("attention"):
            x = x + self._dropout(self.self_attn(self.input_layernorm(x), context))
        return x + self._dropout(self.mlp(self.post_attention_layernorm(x)))

    def _dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout, self.training)


class Body(nn.Module):
    """Holds all but the head, so that the parameters' names begin with `model.`, as in transformers."""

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
        self.config = config
        self.vocab_size = config.vocab_size
        self.context_length = config.context_length
        self.model = Body(config, config.vocab_size)
        if config.has_dropout:
            self.stateless = False  # workers would race for the random numbers
        if not config.tie_word_embeddings:
            self.lm_head = _linear(config, config.hidden_size, config.vocab_size, config.head_bias, role=Role.HEAD)

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        """Tokens [B, T] -> hidden states [B, T, D]. The objective applies `head`, a chunk of tokens at a time."""
        # Where documents begin alike, as with one system prompt, the tokens that they share run only once.
        prefix = self._shared_prefix(batch, cache)
        if prefix is None:
            context = self.context(batch, cache)
        else:
            batch = prefix.inputs(batch)  # [B, T] -> [1, U]
            context = self.context(batch, cache)._replace(prefix=prefix)

        x = self.enter(batch)  # the embeddings, [B, T, D]
        output = run_blocks(self.blocks(), Output(x), context)  # x = block(x, context), for each block
        x = self.leave(output.hidden)  # the final norm

        if prefix is not None:
            x = prefix.expand(x)  # [1, U, D] -> [B, T, D]
        return output._replace(hidden=x)

    def _shared_prefix(self, batch: Batch, cache: Cache | None) -> SharedPrefix | None:
        if self.training and self.config.has_dropout:  # each copy of a token needs a draw of its own
            return None
        return shared_prefix(self, batch, cache)

    def context(self, batch: Batch, cache: Cache | None) -> AttentionContext:
        config = self.config
        windows = {config.window(layer) for layer in range(config.num_hidden_layers)}
        starts = None if cache is None else cache.begin(batch)
        masks = {window: Mask(batch.documents, window=window, starts=starts) for window in windows}
        rotation = None
        if config.positions == "rotary":
            rotation = Rotation(batch.positions, self.frequencies(batch.tokens.device))
        return AttentionContext(masks, rotation, cache)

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
        head = self.model.embed_tokens if self.config.tie_word_embeddings else self.lm_head
        return embeddings, [self.model.norm, head]

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        config = self.config
        attention = 2 * config.head_size * (config.num_attention_heads + config.key_value_heads)
        mlp = (3 if config.gated_mlp else 2) * config.inner_size
        matrices = config.hidden_size * (self.vocab_size + config.num_hidden_layers * (attention + mlp))
        windows = [config.window(layer) for layer in range(config.num_hidden_layers)]
        nominal, attended = attention_flops(seq_len, config.num_attention_heads, config.head_size, windows)
        return Flops(2 * matrices + nominal, 2 * matrices + attended)

    def activation_size(self) -> int:
        config = self.config
        size = super().activation_size()
        if config.activation == "relu" and not config.gated_mlp:
            # Of the MLP's two outputs, ReLU does not keep the first, and nothing keeps the second.
            size -= config.num_hidden_layers * (config.inner_size + config.hidden_size)
        return size

    def write_config(self, folder: Path) -> None:
        write_json(folder / "config.json", {"model_type": OWN_TYPE, **asdict(self.config)})

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        config, weights = to_transformers(self.config, weights, read_tokenizer(folder))
        write_json(folder / "config.json", config)
        write_weights(folder, weights)

    def frequencies(self, device: torch.device) -> Tensor:
        """[E / 2] RoPE's inverse frequencies, one for each pair of a head's channels, with Llama 3's scaling."""
        frequencies = rotary_frequencies(self.config.head_size // 2, self.config.rope_theta, device)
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
    if config.norm == "layer":
        return LayerNorm(config.hidden_size, config.norm_eps)
    return RMSNorm(config.hidden_size, config.norm_eps)


def _linear(
    config: DecoderSettings, inputs: int, outputs: int, bias: bool, output: bool = False, role: Role = Role.MATRIX
) -> Linear:
    """`output` marks a layer that writes into the residual stream."""
    if config.init == "normal":
        init = normal(config.initializer_range)
    elif config.init == "zero-out" and output:
        init = constant(0)
    else:
        init = uniform(inputs**-0.5)
    if not bias:
        return Linear(inputs, outputs, init, role)
    bias_init = init if config.init == "torch" else constant(0)
    return Linear(inputs, outputs, init, role, bias_init)
