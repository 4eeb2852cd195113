"""The work that treadle and its peer are both given."""

from typing import Any, NamedTuple

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TOKENS = 2048
DOCUMENT = 80
"""Tokens in each document of `packed`."""
RECORDS_A_STEP = {"dpo": 8, "grpo": 4}
"""Pairs, and prompts."""
GROUP_SIZE = 8
MAX_TOKENS = 24


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int
    rows: int
    length: int
    experts: int


SHAPES = {
    "256": Shape(width=256, layers=4, heads=4, key_heads=4, vocabulary=8192, rows=8, length=512, experts=64),
    "384": Shape(width=384, layers=3, heads=6, key_heads=2, vocabulary=4096, rows=8, length=256, experts=32),
    "1024": Shape(width=1024, layers=2, heads=16, key_heads=4, vocabulary=4096, rows=4, length=512, experts=16),
}


def model_config(workload: str, shape: Shape, for_peer: bool) -> dict[str, Any]:
    """transformers lacks treadle's mixture of experts, so the peer gets the nearest that it has."""
    config: dict[str, Any] = {
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "vocab_size": shape.vocabulary,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "head_dim": shape.width // shape.heads,
        "max_position_embeddings": shape.length,
    }
    if workload != "moe":
        return config | {"model_type": "llama", "intermediate_size": 3 * shape.width}
    config |= {
        "num_experts": shape.experts,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": shape.width // 2,
        "shared_expert_intermediate_size": shape.width,
    }
    if for_peer:
        return config | {"model_type": "qwen2_moe"}
    return config | {"model_type": "grug_moe", "gated_norm_rank": 16}
