"""The shape of the native decoder, which covers GPT-2, Llama, Mistral, Qwen2 and Qwen3."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from treadle.errors import SettingsError
from treadle.settings.values import Amount, Count, Proportion, Size


@dataclass(frozen=True, kw_only=True)
class DecoderSettings:
    """The architecture. With --init it is that model's."""

    vocab_size: Size | None = None
    """Rows of the embedding. Default: the tokenizer's size, rounded up to a multiple of 128."""
    context_length: Size | None = None
    """The longest input. Default: --seq-len."""
    hidden_size: Size = 1024
    """Width of the residual stream."""
    num_hidden_layers: Size = 24
    """Blocks."""
    num_attention_heads: Size = 16
    """Query heads."""
    num_key_value_heads: Size | None = None
    """Default: one for each query head."""
    head_dim: Size | None = None
    """Default: the width divided by the heads."""
    intermediate_size: Size | None = None
    """Inner width of the MLP. Default: four times the width."""
    activation: Literal["relu", "relu2", "gelu", "gelu_new", "silu"] = "relu"
    """gelu_new is the tanh approximation."""
    gated_mlp: bool = False
    """Multiply the activation by a second projection, as Llama does."""
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm has a bias, RMSNorm has none."""
    norm_eps: Amount = 1e-5
    """Added to the variance."""
    qk_norm: bool = False
    """An RMSNorm on each head's query and key, as in Qwen3."""
    positions: Literal["learned", "rotary"] = "learned"
    """How a token knows where it is."""
    rope_theta: Amount = 10000.0
    """Base of the rotary frequencies."""
    rope_llama3: tuple[Amount, Amount, Amount, Size] | None = None
    """Llama 3's rotary scaling: factor, low and high frequency factors, original context length."""
    sliding_window: Size | None = None
    """A query sees this many keys, its own included."""
    full_attention_layers: tuple[Count, ...] = ()
    """Layers, from 0, that have no window."""
    qkv_bias: bool = False
    """Biases on the query, key and value projections."""
    out_bias: bool = True
    """A bias on attention's output."""
    mlp_bias: bool = True
    """Biases in the MLP."""
    head_bias: bool = True
    """A bias on the logits."""
    tie_word_embeddings: bool = False
    """The head is the embedding."""
    embed_dropout: Proportion = 0.0
    """Any dropout makes a run exact only on the same layout."""
    attention_dropout: Proportion = 0.0
    """On the attention weights."""
    residual_dropout: Proportion = 0.0
    """On what attention and the MLP add."""
    init: Literal["torch", "normal", "zero-out"] = "torch"
    """torch: PyTorch's defaults. normal: N(0, initializer_range). zero-out: by width, with outputs starting at zero."""
    initializer_range: Amount = 0.02
    """The deviation for normal, and of zero-out's embedding."""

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

    def window(self, layer: int) -> int | None:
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
