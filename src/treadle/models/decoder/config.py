"""The shape of the native decoder, which covers GPT-2, Llama, Mistral, Qwen2 and Qwen3."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from treadle.errors import SettingsError
from treadle.settings.values import Amount, Count, Proportion, Size


@dataclass(frozen=True, kw_only=True)
class DecoderSettings:
    """The architecture. With --init, it is that model's."""

    vocab_size: Size | None = None
    """Vocabulary size. Default: the tokenizer's, rounded up to a multiple of 128."""
    context_length: Size | None = None
    """Context length: the longest input that the model takes. Default: --seq-len."""
    hidden_size: Size = 1024
    """Hidden size (the model's width)."""
    num_hidden_layers: Size = 24
    """Number of layers."""
    num_attention_heads: Size = 16
    """Number of attention heads."""
    num_key_value_heads: Size | None = None
    """Number of key and value heads, for grouped-query attention. Default: one for each attention head."""
    head_dim: Size | None = None
    """Size of each attention head. Default: the hidden size divided by the number of heads."""
    intermediate_size: Size | None = None
    """Intermediate size of the MLP. Default: four times the hidden size."""
    activation: Literal["relu", "relu2", "gelu", "gelu_new", "silu"] = "relu"
    """The MLP's activation function. relu2 is squared ReLU, and gelu_new is the tanh approximation of GELU."""
    gated_mlp: bool = False
    """Use a gated MLP. With --model.activation silu, this is Llama's SwiGLU."""
    norm: Literal["layer", "rms"] = "layer"
    """The normalisation: LayerNorm, which has a bias, or RMSNorm, which has none."""
    norm_eps: Amount = 1e-5
    """The epsilon of the normalisation layers."""
    qk_norm: bool = False
    """QK-norm: apply an RMSNorm to each head's queries and keys, as Qwen3 does."""
    positions: Literal["learned", "rotary"] = "learned"
    """The position embeddings: learned, or rotary (RoPE)."""
    rope_theta: Amount = 10000.0
    """The base frequency of the rotary position embeddings."""
    rope_llama3: tuple[Amount, Amount, Amount, Size] | None = None
    """Llama 3's RoPE scaling, as four numbers: the factor, the low and high frequency factors, and the original context
    length."""
    sliding_window: Size | None = None
    """Sliding-window attention: each token attends to this many tokens, itself included."""
    full_attention_layers: tuple[Count, ...] = ()
    """The layers, counted from 0, that use full attention and not the sliding window."""
    qkv_bias: bool = False
    """Give the query, key and value projections a bias."""
    out_bias: bool = True
    """Give attention's output projection a bias."""
    mlp_bias: bool = True
    """Give the MLP's layers a bias."""
    head_bias: bool = True
    """Give the output head a bias."""
    tie_word_embeddings: bool = False
    """Tie the output head's weights to the embeddings."""
    embed_dropout: Proportion = 0.0
    """Dropout on the embeddings. With any dropout, a run repeats exactly only on the same parallel layout."""
    attention_dropout: Proportion = 0.0
    """Dropout on the attention weights."""
    residual_dropout: Proportion = 0.0
    """Dropout on the output of attention and of the MLP."""
    init: Literal["torch", "normal", "zero-out"] = "torch"
    """How the weights are initialised. torch uses PyTorch's defaults, and normal uses --model.initializer-range.
    zero-out scales by the width, and starts the output projections at zero."""
    initializer_range: Amount = 0.02
    """Standard deviation of the initial weights under normal, and of the embeddings under zero-out."""

    ADJUSTABLE: ClassVar[tuple[str, ...]] = (
        "embed_dropout",
        "attention_dropout",
        "residual_dropout",
        # A phase of longer rows retunes these.
        "context_length",
        "rope_theta",
        "rope_llama3",
    )
    """What may differ from a model whose weights are loaded."""

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def inner_size(self) -> int:
        return self.intermediate_size or 4 * self.hidden_size

    @property
    def has_dropout(self) -> bool:
        return bool(self.embed_dropout or self.attention_dropout or self.residual_dropout)

    def window(self, layer: int) -> int | None:
        """The layer's sliding window, or None for full attention."""
        return None if layer in self.full_attention_layers else self.sliding_window

    def check(self) -> None:
        heads = self.num_attention_heads
        if self.head_dim is None:
            check_divides("model.num_attention_heads", heads, "model.hidden_size", self.hidden_size)
        check_divides("model.num_key_value_heads", self.key_value_heads, "model.num_attention_heads", heads)
        if self.tie_word_embeddings and self.head_bias:
            raise SettingsError("A tied head has no bias. Add --model.no-head-bias to --model.tie-word-embeddings.")
        scaling_is_valid = True
        if self.rope_llama3:
            factor, low, high, _ = self.rope_llama3
            scaling_is_valid = factor > 0 and low < high
        if not self.rope_theta or not scaling_is_valid:
            raise SettingsError("model.rope_theta and the scaling factor must be above 0, and low below high.")
        if self.positions == "learned" and (self.rope_llama3 or self.rope_theta != DecoderSettings.rope_theta):
            raise SettingsError(
                "--model.rope-* would have no effect on learned positions. Add --model.positions rotary."
            )
        names_missing_layer = any(layer >= self.num_hidden_layers for layer in self.full_attention_layers)
        if self.full_attention_layers and (not self.sliding_window or names_missing_layer):
            raise SettingsError(
                f"model.full_attention_layers needs a model.sliding_window, and layers below {self.num_hidden_layers}."
            )
        if self.positions == "rotary" and self.head_size % 2:
            raise SettingsError(f"Rotary positions need an even head size, not {self.head_size}. Set --model.head-dim.")


def check_divides(part_name: str, part: int, whole_name: str, whole: int) -> None:
    if whole % part:
        options = [n for n in range(1, whole + 1) if whole % n == 0]
        raise SettingsError(f"{part_name} = {part} does not divide {whole_name} = {whole}. Choose one of {options}.")
