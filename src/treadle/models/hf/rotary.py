"""LongRoPE, whose rotary frequencies depend on the length of the document. B rows, T slots."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def length_dependent_layers(inner: nn.Module) -> list[Any]:
    """The rotary layers that switch to other frequencies beyond the model's original context."""
    return [module for module in inner.modules() if getattr(module, "rope_type", None) == "longrope"]


@contextmanager
def frequencies_by_document(layers: list[Any], lengths: Tensor) -> Iterator[None]:
    """transformers chooses by the longest row of a pass. Within this, a short document keeps its own frequencies.

    `lengths` [B, 1] or [B, T] is the length of the document that each row or slot belongs to.
    """
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(partial(_choose, lengths), with_kwargs=True))
        yield


def _choose(lengths: Tensor, layer: Any, args: Any, kwargs: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    original_context = layer.config.rope_parameters["original_max_position_embeddings"]
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    # The clamp changes only a short document's padding, and makes the layer take the short frequencies.
    short_output = layer.forward(args[0], positions.clamp(max=original_context - 1))
    is_short = (lengths <= original_context).to(positions.device)[:, :, None]
    return tuple(torch.where(is_short, short, long) for short, long in zip(short_output, output, strict=True))
