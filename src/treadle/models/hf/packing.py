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
_WINDOW_IN_EVERY_LAYER = ("mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2")
_WINDOW_BY_LAYER_TYPE = ("gemma3_text", "olmo3", "qwen2", "qwen3", "smollm3")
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
    return {
        "position_ids": batch.positions,
        # transformers takes a mask of four axes for ready-made, and so builds none of its own.
        "attention_mask": torch.ones_like(batch.tokens, dtype=torch.bool)[:, None, None, :],
        "packed_masks": _masks(config, batch.documents),
        "shared_prefix": prefix,
    }


def _masks(config: Any, documents: Tensor) -> dict[int | None, Mask]:
    """By the `sliding_window` that a layer hands to its attention function."""
    window = getattr(config, "sliding_window", None)
    if config.model_type in _WINDOW_IN_EVERY_LAYER:
        return {window: Mask(documents, window=window)}
    if config.model_type in _WINDOW_BY_LAYER_TYPE:
        windows = {window if kind == "sliding_attention" else None for kind in config.layer_types}
        return {window: Mask(documents, window=window) for window in windows}
    # The other families have no window, even if their config.json has kept one from the model that it was made from.
    return dict.fromkeys((None, window), Mask(documents))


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
