"""The shape of the looped model, which is read from a model folder. The defaults are those of Dory 4B."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from treadle.errors import SettingsError
from treadle.models.decoder.config import check_divides
from treadle.settings.values import Amount, Count, Size

LayerType = Literal["sliding_attention", "full_attention"]
Projection = Literal["auto", "ngpt", "off"]


@dataclass(frozen=True, kw_only=True)
class LoopedSettings:
    """A layer is an attention and an MLP together."""

    vocab_size: Size = 131072
    context_length: Size = 8192
    hidden_size: Size = 2560
    intermediate_size: Size = 7168
    num_attention_heads: Size = 16
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    n_input_layers: Count = 8
    n_recurrent_layers: Count = 20
    n_output_layers: Count = 8
    n_recurrent_loops: Size = 2
    """Passes through the recurrent layers, where a batch does not say."""
    layer_types: tuple[LayerType, ...] = ()
    """One for each layer. Default: every fourth is full."""
    sliding_window: Size = 1024
    sliding_rope_theta: Amount = 1e4
    full_rope_theta: Amount = 1e7
    initializer_range: Amount = 0.0177
    """Learned scales are stored as multiples of this, so it enters the forward pass."""
    ngpt_alpha_init: Amount = 0.05
    """How far a fresh layer moves the stream towards its own output."""
    projection: Projection = "auto"
    """Along which axis training keeps a matrix at unit length. auto: as found. ngpt: along the width. off: none."""

    ADJUSTABLE: ClassVar[tuple[str, ...]] = ("n_recurrent_loops", "projection", "context_length")
    """What may differ from a model whose weights are loaded."""

    @property
    def layers(self) -> int:
        return self.n_input_layers + self.n_recurrent_layers + self.n_output_layers

    def layer_type(self, layer: int) -> LayerType:
        if self.layer_types:
            return self.layer_types[layer]
        return "sliding_attention" if (layer + 1) % 4 else "full_attention"

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_type(layer) == "sliding_attention" else None

    def check(self) -> None:
        check_divides("num_key_value_heads", self.num_key_value_heads, "num_attention_heads", self.num_attention_heads)
        if self.head_dim % 2:
            raise SettingsError(f"Rotary positions need an even head_dim, not {self.head_dim}. Add or take one.")
        if len(self.layer_types) not in (0, self.layers):
            raise SettingsError(
                f"layer_types names {len(self.layer_types)} layers, and the input, recurrent and output layers are "
                f"{self.layers}. Give one type for each, or leave it out."
            )
        for name in ("initializer_range", "sliding_rope_theta", "full_rope_theta"):
            if not getattr(self, name):
                raise SettingsError(f"{name} is 0, and the model divides by it. It must be above 0.")
