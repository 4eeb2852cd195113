"""Running a causal model on from a state that it never changes, so that many rows can share one read of a context.

This is how a writer trains: gradients flow through the rows, and a layer may be recomputed. To generate, it uses the KV
cache like any decoder.

C contexts, L their slots, B rows, T their slots, D width.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batch import Batch
from treadle.models.base import Model
from treadle.models.decoder.model import Decoder
from treadle.ops.attention import Mask


class State(NamedTuple):
    """What a model remembers of the tokens so far."""

    layers: Sequence[Mapping[str, Tensor]]
    """Each [C, ...]: keys and values, or a linear layer's recurrent matrix and the last inputs of its convolution."""
    real: Tensor
    """[C, L] True at a token. Padding comes first: after the tokens it would corrupt a linear layer's state."""


def read(model: Model, contexts: Batch) -> tuple[Tensor, State]:
    """Hidden states [C, L, D], padded on the left, and the state after them."""
    width = contexts.tokens.shape[1]
    lengths = contexts.real.sum(1, keepdim=True)
    slots = (torch.arange(width, device=contexts.tokens.device) + lengths) % width  # rotates the padding to the front
    real = contexts.real.gather(1, slots)
    left_padded = replace(
        contexts,
        tokens=contexts.tokens.gather(1, slots),
        positions=contexts.positions.gather(1, slots),
        documents=real.long(),  # padding is document 0
    )
    views = [_View({}, None, keeps=True) for _ in model.blocks()]
    with torch.no_grad():
        hidden = _run(model, left_padded, views, real)
    return hidden, State([view.after for view in views], real)


def follow(model: Model, batch: Batch, state: State) -> Tensor:
    """Hidden states [B, T, D] of rows that each continue the context that `prefix_rows` names."""
    views = [_View(layer, batch.prefix_rows, keeps=False) for layer in state.layers]
    return _run(model, batch, views, _then_tokens(state.real[batch.prefix_rows], batch))


def _then_tokens(real: Tensor, batch: Batch) -> Tensor:
    """[B, L] -> [B, L + T], with the batch's slots after the state's."""
    return F.pad(real, (0, batch.tokens.shape[1]), value=True)  # causality hides a row's own padding


class _View:
    """One layer's cache. It writes nothing that it reads, so a layer that is recomputed sees what it saw before."""

    def __init__(self, before: Mapping[str, Tensor], rows: Tensor | None, keeps: bool) -> None:
        """`rows` [B] names each row's context. With `keeps`, `after` gathers the state after the new tokens."""
        self.before = before
        self.rows = rows
        self.keeps = keeps
        self.after: dict[str, Tensor] = {}

    def _get(self, name: str) -> Tensor | None:
        # Spread over the rows only now, inside the layer, so that recomputation does not have to store the copies.
        earlier = self.before.get(name)
        if earlier is None or self.rows is None:
            return earlier
        return earlier[self.rows]

    def _joined(self, name: str, new: Tensor, axis: int) -> Tensor:
        earlier = self._get(name)
        joined = new if earlier is None else torch.cat([earlier, new], axis)
        if self.keeps:
            self.after[name] = joined
        return joined

    def extend(self, key: tuple[object, str], new: Tensor) -> Tensor:
        """All that the native decoder asks of a cache. The methods below are what transformers' layers ask."""
        return self._joined(key[1], new, 1)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._joined("k", keys, 2), self._joined("v", values, 2)

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """None, or a step of one token would update it in place."""

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        joined = self._joined("convolution", inputs, 2)
        if self.keeps:
            self.after["convolution"] = joined[..., -conv_kernel_size:].clone()
        return joined

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self._get("recurrent")

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def update_recurrent_state(self, matrix: Tensor, *_: Any, **__: Any) -> None:
        if self.keeps:
            self.after["recurrent"] = matrix


def _run(model: Model, batch: Batch, views: Sequence[Any], real: Tensor) -> Tensor:
    """`real` [B, L + T] covers the state's slots and the batch's."""
    length = batch.tokens.shape[1]
    earlier = real[:, :-length] if real.shape[1] > length else None
    if isinstance(model, Decoder):
        return _run_native(model, batch, views, earlier)
    return _run_transformers(model, batch, views, real, earlier)


def _run_native(model: Decoder, batch: Batch, views: Sequence[Any], earlier: Tensor | None) -> Tensor:
    context = model.context(batch, None)
    if earlier is not None:
        masks = {window: Mask(batch.documents, window=window, earlier=earlier) for window in context.masks}
        context = context._replace(masks=masks)
    x = model.enter(batch)
    for block, view in zip(model.blocks(), views, strict=True):
        x = block(x, context._replace(cache=view))
    return model.leave(x)


def _run_transformers(model: Model, batch: Batch, views: Sequence[Any], real: Tensor, earlier: Tensor | None) -> Tensor:
    body: Any = next(module for module in model.modules() if hasattr(module, "rotary_emb"))
    x = body.embed_tokens(batch.tokens)
    angles = body.rotary_emb(x, batch.positions)
    attention_mask = Mask(batch.documents, earlier=earlier).dense(real.shape[1])
    padding_mask = real[:, -batch.tokens.shape[1] :]  # all that a linear-attention layer takes
    for layer, view in zip(model.blocks(), views, strict=True):
        mask = padding_mask if hasattr(layer, "linear_attn") else attention_mask
        x = layer(x, position_embeddings=angles, attention_mask=mask, cache=view)
    return body.norm(x)
