"""The shape of the mixture-of-experts decoder."""

from dataclasses import dataclass
from typing import ClassVar

from treadle.errors import SettingsError
from treadle.models.decoder.config import check_divides
from treadle.settings.values import Amount, Count, Size

LLAMA3_VOCABULARY = 128_256


@dataclass(frozen=True, kw_only=True)
class MoeModelSettings:
    """The architecture. With --budget, the sizes follow the hidden size. With --init, it is that model's."""

    vocab_size: Size = LLAMA3_VOCABULARY
    """Vocabulary size. Unless you give it, it becomes the tokenizer's, rounded up to a multiple of 128."""
    hidden_size: Size = 512
    """Hidden size (the model's width)."""
    num_hidden_layers: Size = 6
    """Number of layers. Every layer has experts."""
    num_attention_heads: Size = 4
    """Number of attention heads."""
    num_key_value_heads: Size = 1
    """Number of key and value heads, for grouped-query attention."""
    head_dim: Size | None = None
    """Size of each attention head, which must be a multiple of 4. Default: the hidden size divided by the number of
    heads."""
    num_experts: Size = 256
    """Number of routed experts in each layer."""
    num_experts_per_tok: Size = 4
    """Number of experts that each token is routed to (top-k)."""
    moe_intermediate_size: Size = 256
    """Intermediate size of each routed expert."""
    shared_expert_intermediate_size: Count = 512
    """Intermediate size of the shared expert, which every token passes through. 0 leaves it out."""
    gated_norm_rank: Size = 128
    """Rank of the low-rank gate that follows each RMSNorm."""
    sliding_window: Size = 2048
    """In a sliding-window layer, each token attends to this many tokens, itself included."""
    long_every: Size = 4
    """Every Nth layer, and the last, uses full attention and not the sliding window."""
    long_rope: bool = False
    """Use rotary position embeddings in the full-attention layers too."""
    pko: bool = False
    """Partial key offset: in the full-attention layers, half of each key comes from the previous token."""
    qk_mult: Amount = 1.3
    """A factor by which the attention scores are multiplied."""
    rope_theta: Amount = 10000.0
    """The base frequency of the rotary position embeddings (RoPE)."""
    rms_norm_eps: Amount = 1e-5
    """The epsilon of the RMSNorm layers."""
    routing_sum: Amount = 2.5
    """The sum to which the routing weights of a token's experts are scaled."""
    qb_group_rows: Size = 1
    """Load balancing takes its quantiles over groups of this many sequences. A group cannot be split between devices or
    micro-batches."""
    freeze_bias: bool = False
    """Freeze the routers' load-balancing bias, as fine-tuning should."""
    z_loss_weight: Amount = 1e-4
    """Weight of the z-loss, which is the squared log-sum-exp of the logits."""
    router_z_loss_weight: Amount = 0.0
    """Weight of the z-loss on the routers' scores."""
    initializer_range: Amount | None = None
    """Standard deviation of the initial weights. Under muonh, it also fixes the norm of each matrix. Default: 0.5 /
    sqrt(hidden size)."""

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
        """The layer's sliding window, or None for full attention."""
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
