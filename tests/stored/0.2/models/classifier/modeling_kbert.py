"""A bidirectional encoder (kbert) for transformers, in plain PyTorch.

    model = AutoModelForMaskedLM.from_pretrained(folder, trust_remote_code=True)

A classifier opens with AutoModelForSequenceClassification. Each row is one text, padded under an attention mask.
Shapes: B rows, T tokens, D width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, MaskedLMOutput, SequenceClassifierOutput

ROTARY_BASE = 1024


class KBertConfig(PretrainedConfig):
    """Every size and setting comes from config.json."""

    model_type = "kbert"


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=2**-23).to(x.dtype)


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary positions, in which half of the pairs stand still. x [B, heads, T, head size], positions [B, T]."""
    turning = x.shape[-1] // 4
    frequencies = F.pad(ROTARY_BASE ** -torch.linspace(0, 1, turning, device=x.device), (0, turning))
    angles = positions[:, None, :, None] * frequencies
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * angles.cos() + b * angles.sin(), b * angles.cos() - a * angles.sin()], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config: KBertConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.up_proj = nn.Linear(width, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, width, bias=False)
        self.residual_mix = nn.Parameter(torch.tensor([1.0, 0.0]))
        self.value_mix = nn.Parameter(torch.tensor([0.5, 0.5]))

    def forward(
        self, x: Tensor, embedded: Tensor, earlier: Tensor | None, visible: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The next x, and this layer's values. `earlier` are the values of an earlier layer."""
        x = self.residual_mix[0] * x + self.residual_mix[1] * embedded
        normed = norm(x)
        q = rotate(norm(self._heads(self.q_proj(normed))), positions)
        k = rotate(norm(self._heads(self.k_proj(normed))), positions)
        v = self._heads(self.v_proj(normed))
        v = self.value_mix[0] * v + self.value_mix[1] * (v if earlier is None else earlier)
        mixed = F.scaled_dot_product_attention(q, k, v, visible)
        x = x + self.o_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.down_proj(F.relu(self.up_proj(norm(x))).square()), v

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # [B, heads, T, head size]


class KBertModel(PreTrainedModel):
    config_class = KBertConfig
    _no_split_modules = ("Block",)

    def __init__(self, config: KBertConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.skip = nn.Parameter(torch.ones(config.num_hidden_layers // 2))
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=self.encode(input_ids, attention_mask))

    def encode(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        positions = attention_mask.cumsum(1) - 1
        slots = torch.arange(input_ids.shape[1], device=input_ids.device)
        distance = (slots[:, None] - slots).abs()
        visible = attention_mask.bool()[:, None, None, :] & (distance < (self.config.window or len(slots)))
        visible |= distance == 0  # padding sees itself, or its softmax could be NaN

        # The second half adds the first half's outputs, last first. The last quarter mixes in the first's values.
        embedded = norm(self.embed_tokens(input_ids))
        x = embedded
        quarter = len(self.layers) // 4
        outputs: list[Tensor] = []
        values: list[Tensor] = []
        for layer, block in enumerate(self.layers):
            if layer >= 2 * quarter:
                x = x + self.skip[layer - 2 * quarter] * outputs.pop()
            earlier = values.pop(0) if layer >= 3 * quarter else None
            x, v = block(x, embedded, earlier, visible, positions)
            if layer < 2 * quarter:
                outputs.append(x)
            if layer < quarter:
                values.append(v)
        return norm(x)


class KBertForMaskedLM(KBertModel):
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> MaskedLMOutput:
        logits = F.linear(self.encode(input_ids, attention_mask), self.embed_tokens.weight).float()
        cap = self.config.logit_cap
        if cap:
            logits = cap * torch.tanh(logits / cap)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return MaskedLMOutput(loss=loss, logits=logits)


class KBertForSequenceClassification(KBertModel):
    def __init__(self, config: KBertConfig) -> None:
        super().__init__(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> SequenceClassifierOutput:
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        hidden = self.encode(input_ids, attention_mask)
        first = attention_mask.long().argmax(1)  # each row's CLS
        logits = self.classifier(hidden[torch.arange(len(hidden)), first])
        loss = None if labels is None else F.cross_entropy(logits.float(), labels)
        return SequenceClassifierOutput(loss=loss, logits=logits)
