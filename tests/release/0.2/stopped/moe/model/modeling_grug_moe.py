"""A mixture-of-experts decoder (grug_moe) for transformers, in plain PyTorch.

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

Each row is one text, padded on either side under an attention mask. The routers' balancing bias stays as it is.
Shapes: B rows, T new tokens, S cached and new tokens, D width, E experts, K experts for each token.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast, SequenceClassifierOutput

HEAD_EPS = 1e-6
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""Its name among the inputs and outputs, which depends on the version of transformers."""


class GrugMoeConfig(PretrainedConfig):
    """Every size and setting comes from config.json."""

    model_type = "grug_moe"

    @property
    def layer_types(self) -> list[str]:
        """The cache keeps all keys of every layer, and the attention mask applies the window."""
        return ["full_attention"] * getattr(self, "num_hidden_layers", 0)


def rms(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)


def rotate(x: Tensor, positions: Tensor, theta: float) -> Tensor:
    """Rotary positions on the first half of each head. x [B, heads, T, head size], positions [B, T]."""
    pairs = x.shape[-1] // 4
    frequencies = theta ** (-torch.arange(pairs, device=x.device) / pairs)
    angles = positions[:, None, :, None] * frequencies
    a, b, still = x.float().split([pairs, pairs, 2 * pairs], -1)
    turned = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), still]
    return torch.cat(turned, -1).to(x.dtype)


class NormGate(nn.Module):
    def __init__(self, config: GrugMoeConfig) -> None:
        super().__init__()
        self.down_proj = nn.Linear(config.hidden_size, config.gated_norm_rank, bias=False)
        self.up_proj = nn.Linear(config.gated_norm_rank, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.up_proj(F.silu(self.down_proj(x))).sigmoid()


class Attention(nn.Module):
    def __init__(self, config: GrugMoeConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.is_long = (layer + 1) % config.long_every == 0 or layer == config.num_hidden_layers - 1
        width = config.hidden_size
        heads = config.num_attention_heads
        self.head_size = config.head_dim or width // heads
        self.q_proj = nn.Linear(width, heads * self.head_size, bias=False)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_size, bias=False)
        self.o_proj = nn.Linear(heads * self.head_size, width, bias=False)
        self.attn_gate = nn.Linear(width, heads, bias=False)

    def forward(self, x: Tensor, real: Tensor, cache: Cache | None) -> Tensor:
        """x [B, T, D]; real [B, S] is False at padding."""
        config = self.config
        length = x.shape[1]
        q = self._heads(self.q_proj(x))
        k = self._heads(self.k_proj(x))
        v = self._heads(self.v_proj(x))
        if cache is not None:
            k, v = cache.update(k, v, self.layer)
        if self.is_long and config.pko:  # half of each key comes from the token before
            first_half, second_half = (k * real[:, None, :, None]).chunk(2, -1)
            k = torch.cat([first_half, F.pad(second_half[:, :, :-1], (0, 0, 1, 0))], -1)
        q = rms(q, HEAD_EPS)
        k = rms(k, HEAD_EPS)
        positions = real.cumsum(1) - 1
        if config.long_rope or not self.is_long:
            q = rotate(q, positions[:, -length:], config.rope_theta)
            k = rotate(k, positions, config.rope_theta)

        slots = torch.arange(real.shape[1], device=x.device)
        distance = slots[-length:, None] - slots  # [T, S]
        visible = (distance >= 0) & real[:, None, None, :]
        if not self.is_long:
            visible &= distance < config.sliding_window
        visible |= distance == 0  # padding sees itself, or its softmax would be NaN
        scale = config.qk_mult / self.head_size**0.5
        y = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True).float()

        # Exclusive self-attention: remove what the token's own value already says.
        own = v[:, :, -length:].float().repeat_interleave(q.shape[1] // v.shape[1], 1)
        y = y - own * (y * own).sum(-1, keepdim=True) / (own.square().sum(-1, keepdim=True) + HEAD_EPS)
        y = y.transpose(1, 2).to(x.dtype) * 2 * self.attn_gate(x).sigmoid()[..., None]
        return self.o_proj(y.flatten(2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size)).transpose(1, 2)  # [B, heads, T, head size]


class Stack(nn.Module):
    """One matrix for each expert."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count, outputs, inputs))


class Experts(nn.Module):
    def __init__(self, config: GrugMoeConfig) -> None:
        super().__init__()
        self.gate_proj = Stack(config.num_experts, config.hidden_size, config.moe_intermediate_size)
        self.up_proj = Stack(config.num_experts, config.hidden_size, config.moe_intermediate_size)
        self.down_proj = Stack(config.num_experts, config.moe_intermediate_size, config.hidden_size)

    def forward(self, x: Tensor, expert: int) -> Tensor:
        inner = F.silu(F.linear(x, self.gate_proj.weight[expert])) * F.linear(x, self.up_proj.weight[expert])
        return F.linear(inner, self.down_proj.weight[expert])


class Router(nn.Module):
    bias: Tensor

    def __init__(self, config: GrugMoeConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.zeros(config.num_experts, config.hidden_size))
        self.register_buffer("bias", torch.zeros(config.num_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [N, D] -> experts and their weights, each [N, K]. The bias takes part only in the choice."""
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(x.float(), self.weight.float())
        ranked = (scores + self.bias).argsort(dim=-1, descending=True, stable=True)
        chosen = ranked[:, : self.config.num_experts_per_tok]
        gates = scores.gather(-1, chosen).sigmoid()
        return chosen, self.config.routing_sum * gates / (gates.sum(-1, keepdim=True) + 1e-9)


class RoutedMLP(nn.Module):
    def __init__(self, config: GrugMoeConfig) -> None:
        super().__init__()
        self.router = Router(config)
        self.experts = Experts(config)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        chosen, weights = self.router(tokens)
        mixed = torch.zeros_like(tokens, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            mixed.index_add_(0, rows, self.experts(tokens[rows], expert) * weights[rows, ranks, None])
        return mixed.view_as(x).to(x.dtype)


class SharedExpert(nn.Module):
    def __init__(self, config: GrugMoeConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.shared_expert_intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.shared_expert_intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.shared_expert_intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: GrugMoeConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attn_gated_norm = NormGate(config)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp_gated_norm = NormGate(config)
        self.mlp = RoutedMLP(config)
        self.shared_expert = SharedExpert(config) if config.shared_expert_intermediate_size else None

    def forward(self, x: Tensor, real: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.self_attn(self.attn_gated_norm(self.input_layernorm(x)), real, cache)
        normed = self.mlp_gated_norm(self.post_attention_layernorm(x))
        if self.shared_expert is not None:
            x = x + self.shared_expert(normed)
        return x + self.mlp(normed)


class GrugMoePreTrainedModel(PreTrainedModel):
    config_class = GrugMoeConfig
    base_model_prefix = "model"
    _no_split_modules = ("Block",)
    _keep_in_fp32_modules_strict = ("router",)  # in half precision, near ties between experts would be ties


class GrugMoeModel(GrugMoePreTrainedModel):
    _keys_to_ignore_on_load_unexpected = ("lm_head", "score")

    def __init__(self, config: GrugMoeConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.embed_gated_norm = NormGate(config)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.final_gated_norm = NormGate(config)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        use_cache: bool | None = None,
        **unused: Any,
    ) -> BaseModelOutputWithPast:
        if cache is None:
            cache = past_key_values
        if use_cache and cache is None:
            cache = DynamicCache()
        if attention_mask is None:
            cached = 0 if cache is None else cache.get_seq_length()
            attention_mask = input_ids.new_ones(len(input_ids), cached + input_ids.shape[1])
        x = self.embed_gated_norm(self.embed_norm(self.embed_tokens(input_ids)))
        for block in self.layers:
            x = block(x, attention_mask.bool(), cache)
        return BaseModelOutputWithPast(last_hidden_state=self.final_gated_norm(self.norm(x)), **{CACHE: cache})


class GrugMoeForCausalLM(GrugMoePreTrainedModel, GenerationMixin):
    def __init__(self, config: GrugMoeConfig) -> None:
        super().__init__(config)
        self.model = GrugMoeModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        use_cache: bool | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        **loss_options: Any,
    ) -> CausalLMOutputWithPast:
        output = self.model(input_ids, attention_mask, cache, past_key_values, use_cache)
        logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **loss_options)
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE: output.get(CACHE)})


class GrugMoeForSequenceClassification(GrugMoePreTrainedModel):
    def __init__(self, config: GrugMoeConfig) -> None:
        super().__init__(config)
        self.model = GrugMoeModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> SequenceClassifierOutput:
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        last = attention_mask.cumsum(1).argmax(1)  # each row's last real token
        logits = self.score(hidden[torch.arange(len(hidden)), last])
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits)
