"""The shape of the mixture-of-experts decoder."""

from dataclasses import dataclass
from typing import ClassVar

from treadle.errors import SettingsError
from treadle.models.decoder.config import check_divides
from treadle.settings.values import Amount, Count, Size

LLAMA3_VOCABULARY = 128_256


@dataclass(frozen=True, kw_only=True)
class MoeModelSettings:
    """The architecture. With --budget, its sizes follow the width. With --init it is that model's."""

    vocab_size: Size = LLAMA3_VOCABULARY
    """Rows of the embedding. With a tokenizer, the default is its size, rounded up to a multiple of 128."""
    hidden_size: Size = 512
    """Width of the residual stream."""
    num_hidden_layers: Size = 6
    """Blocks. Each has experts."""
    num_attention_heads: Size = 4
    """Query heads."""
    num_key_value_heads: Size = 1
    """Key and value heads."""
    head_dim: Size | None = None
    """A multiple of 4. Default: the width divided by the heads."""
    num_experts: Size = 256
    """Routed experts in a block."""
    num_experts_per_tok: Size = 4
    """How many of them a token visits."""
    moe_intermediate_size: Size = 256
    """Inner width of a routed expert."""
    shared_expert_intermediate_size: Count = 512
    """Inner width of the expert that every token visits; 0 leaves it out."""
    gated_norm_rank: Size = 128
    """Inner width of the gate on each norm."""
    sliding_window: Size = 2048
    """On a short layer a query sees this many keys, its own included."""
    long_every: Size = 4
    """Every so many layers, and the last, are long: they have no window."""
    long_rope: bool = False
    """Give long layers rotary positions too."""
    pko: bool = False
    """Partial key offset: on long layers, half of each key comes from the token before."""
    qk_mult: Amount = 1.3
    """A factor on the attention scores."""
    rope_theta: Amount = 10000.0
    """Base of the rotary frequencies."""
    rms_norm_eps: Amount = 1e-5
    """Added to the mean square."""
    routing_sum: Amount = 2.5
    """What the weights of a token's experts add up to."""
    qb_group_rows: Size = 1
    """Balancing takes its quantiles over groups of this many rows. No rank or microbatch may cut one."""
    freeze_bias: bool = False
    """Leave the routers' balancing bias as it is, as fine-tuning should."""
    z_loss_weight: Amount = 1e-4
    """On the squared log-sum-exp of the logits."""
    router_z_loss_weight: Amount = 0.0
    """The same for the routers' scores."""
    initializer_range: Amount | None = None
    """Deviation of the starting weights, which fixes each matrix's norm under muonh. Default: 0.5 / sqrt(width)."""

    ADJUSTABLE: ClassVar[tuple[str, ...]] = (
        "qb_group_rows",
        "freeze_bias",
        "z_loss_weight",
        "router_z_loss_weight",
        # A phase of longer rows retunes these three.
        "sliding_window",
        "qk_mult",
        "rope_theta",
    )
    """What may differ from a model whose weights are loaded."""

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        """None on a long layer."""
        is_long = (layer + 1) % self.long_every == 0 or layer == self.num_hidden_layers - 1
        return None if is_long else self.sliding_window

    def check(self) -> None:
        heads = self.num_attention_heads
        experts = self.num_experts
        size = self.head_size
        if self.head_dim is None:
            check_divides("model.num_attention_heads", heads, "model.hidden_size", self.hidden_size)
        check_divides("model.num_key_value_heads", self.num_key_value_heads, "model.num_attention_heads", heads)
        if size % 4:
            nearest = sorted({max(4, size - size % 4), size - size % 4 + 4})
            raise SettingsError(
                f"model.head_dim is {size}, and half of each head turns in pairs, so it must be a multiple of 4. "
                f"Set --model.head-dim to {' or '.join(map(str, nearest))}."
            )
        if self.num_experts_per_tok >= experts:
            fewer = f"Choose it from 1 to {experts - 1}, or raise" if experts > 1 else "Raise"
            raise SettingsError(
                f"model.num_experts_per_tok = {self.num_experts_per_tok} leaves none of model.num_experts = {experts} "
                f"unchosen. {fewer} --model.num-experts to {self.num_experts_per_tok + 1} or more."
            )
        if not self.rope_theta:
            raise SettingsError("model.rope_theta is 0. It must be above 0, such as 10000.")
