"""`quick` with gated attention (Qiu et al. 2025): a sigmoid gate on the token scales each head's output.

treadle train examples/own_attention.py --data book.txt
"""

import torch

import treadle

RECIPE = "quick"


class GatedAttention(torch.nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = treadle.Linear(width, 3 * width, treadle.normal(0.5 * width**-0.5))
        self.gate = treadle.Linear(width, heads, treadle.normal(0.02), treadle.Role.GATE)
        self.out = treadle.Linear(width, width, treadle.normal(0.002))

    def forward(self, x: torch.Tensor, context: treadle.AttentionContext) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)  # each [B, T, heads, head size]
        # This applies the rotary positions, keeps each token within its document, and uses the KV cache.
        mixed = context.attend(self, q, k, v)
        gates = self.gate(x).sigmoid()[..., None]  # [B, T, heads, 1]
        return self.out((gates * mixed).flatten(2))


def build(settings: treadle.QuickSettings) -> treadle.Job:
    job = treadle.build(settings)
    config = job.model.config
    for block in job.model.blocks():
        block.self_attn = GatedAttention(config.hidden_size, config.num_attention_heads)
    return job
