"""Giving a transformers decoder a packed row as it is, with treadle's attention: one large pass.

An accelerator is fastest that way, and on any device it lets documents share their prompt.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.ops.attention import Mask
from treadle.ops.prefix import SharedPrefix, attend_shared

DENSE_FAMILIES = (
    "cohere",
    "gemma",
    "gemma3_text",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "olmo",
    "olmo2",
    "olmo3",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
    "starcoder2",
)
EXPERT_FAMILIES = ("mixtral", "olmoe", "qwen3_moe")
"""In these and the dense families, tokens meet only in plain softmax attention. The tests run each of them."""
IMPLEMENTATION = "treadle_packed"


def takes_packed_rows(inner: Any) -> bool:
    config = inner.config
    if not type(inner).__module__.startswith("transformers.models."):  # a folder's own code may ignore our attention
        return False
    if config.model_type not in DENSE_FAMILIES + EXPERT_FAMILIES:
        return False
    # These rotary embeddings change with the longest document of a pass.
    rotary = str(config.rope_parameters)
    return "longrope" not in rotary and "dynamic" not in rotary


def packed_inputs(config: Any, batch: Batch, prefix: SharedPrefix | None) -> dict[str, Any]:
    """The model's keyword arguments for a packed pass. It is switched to treadle's attention on the way.

    With a prefix, `batch` has its distinct tokens.
    """
    if config._attn_implementation != IMPLEMENTATION:
        _switch_attention(config)
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    windows = {window}
    if layer_types:
        windows = {window if kind == "sliding_attention" else None for kind in layer_types}
    return {
        "position_ids": batch.positions,
        # transformers takes a mask of four axes for ready-made, and so builds none of its own.
        "attention_mask": torch.ones_like(batch.tokens, dtype=torch.bool)[:, None, None, :],
        "packed_masks": {window: Mask(batch.documents, window=window) for window in windows},
        "shared_prefix": prefix,
    }


def _switch_attention(config: Any) -> None:
    """For good, since a block that is recomputed runs long after the model's forward pass has returned."""
    from transformers import AttentionInterface, AttentionMaskInterface

    usual_attention = AttentionInterface()["sdpa"]

    def attention(
        module: Any, q: Tensor, k: Tensor, v: Tensor, visible: Any, packed_masks: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        """q, k, v [B, H, T, E] -> [B, T, H, E]"""
        if packed_masks is None:  # generating, or a document a row
            return usual_attention(module, q, k, v, visible, **options)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask = packed_masks[options.get("sliding_window")]
        return attend_shared(q, k, v, mask, options["shared_prefix"], scale=options["scaling"]), None

    AttentionInterface.register(IMPLEMENTATION, attention)
    AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
    config._attn_implementation = IMPLEMENTATION
