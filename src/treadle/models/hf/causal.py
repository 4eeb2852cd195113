"""Any causal model that transformers has, behind treadle's interface. B rows, T slots, D width, V vocabulary."""

import inspect
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.errors import InputError
from treadle.models.base import Model, Output
from treadle.models.cache import Cache
from treadle.models.folder import LoadOptions
from treadle.models.hf.base import HFModel, skeleton, stored_weights
from treadle.models.weights import LazyStateDict
from treadle.ops.attention import Mask
from treadle.ops.loss import Head

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_TINY, _HUGE = 2.0**-10, 2.0**20


class HFCausalLM(HFModel):
    """Each document of a packed row runs as a row of its own. That isolates it from attention, convolution and
    recurrence alike, whatever masks the model honours, at a cost that follows the documents' lengths."""

    finish: tuple[float, float | None] | None = None
    """The scale and the cap that the model puts on its head's output. The first forward pass measures them."""

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        if cache is not None:
            return Output(self._continue(batch.tokens, cache))
        documents = batch.documents.cpu()
        slots, places, lengths = Mask(documents if batch.real.any() else torch.zeros_like(documents)).buckets
        device, shapes = batch.tokens.device, [(len(bucket), int(bucket[0])) for bucket in lengths]
        pieces = batch.tokens.flatten()[slots.to(device)].split([rows * width for rows, width in shapes])
        groups = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        if any(hasattr(block, "reshard") for block in self.blocks()):  # sharded blocks must all run equally often
            padded = torch.cat([torch.nn.functional.pad(group, (0, shapes[0][1] - group.shape[1])) for group in groups])
            parts = self._run(padded, use_cache=False)[0].split([rows for rows, _ in shapes])
            states = [part[:, :width] for part, (_, width) in zip(parts, shapes, strict=True)]
        else:
            states = [self._run(group, use_cache=False)[0] for group in groups]
        hidden = torch.cat([state.flatten(0, 1) for state in states]).index_select(0, places.to(device))
        return Output(hidden.unflatten(0, batch.tokens.shape))

    def head(self) -> Head:
        layer, (scale, cap) = self.inner.get_output_embeddings(), self.finish or (1.0, None)
        bias = getattr(layer, "bias", None)
        return Head(layer.weight, None if bias is None else bias * scale, cap)

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, so that a result does not depend on how the documents are packed or split."""
        return super().train(False)

    def _continue(self, tokens: Tensor, cache: Cache) -> Tensor:
        seen, state = cache.extend((self, "tokens"), tokens), cache.state.get(self)
        hidden, output = self._run(tokens if state else seen, use_cache=True, **(state or {}))
        taken = [name for name in _CACHE_NAMES if name in inspect.signature(self.inner.forward).parameters]
        given = [output[name] for name in _CACHE_NAMES if name in output.keys()]  # noqa: SIM118
        cache.state[self] = dict(zip(taken[:1], given, strict=False))  # without one, all that was seen runs again
        return hidden[:, -tokens.shape[1] :]

    def _run(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Any]:
        """tokens [B, T] -> what enters the head [B, T, D], already scaled, and the model's output.

        The head gets a single slot, so the logits never exist. In their place the model finishes known values.
        """
        layer, entered = self.inner.get_output_embeddings(), []
        known = torch.linspace(-30, 30, len(layer.weight), device=tokens.device)
        known[0], known[1] = _TINY, _HUGE

        def intercept(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            entered.append(inputs[0])
            return inputs[0][:1, :1].detach()

        with (
            layer.register_forward_pre_hook(intercept),
            layer.register_forward_hook(lambda *_: known.clone()[None, None]),
        ):
            output = self.inner(input_ids=tokens, **options)
        if self.finish is None:
            self.finish = _fit(known, output.logits.detach().flatten().float()) if len(entered) == 1 else None
        if self.finish is None:
            raise InputError(
                f"{type(self.inner).__name__} does more to its logits than a linear head with a scale and a cap, "
                "which is all that treadle's loss can follow. Choose another model."
            )
        return entered[0] * self.finish[0], output


def open_causal(folder: Path, config: Any, options: LoadOptions) -> tuple[Model, LazyStateDict]:
    inner = skeleton("AutoModelForCausalLM", config, options.trust_remote_code)
    if inner.get_output_embeddings() is None:
        raise InputError(f"{folder}: the model does not say which layer is its head. Choose another model.")
    weights = stored_weights(inner, folder, others_allowed=options.task_heads)
    return HFCausalLM(inner, folder, options.trust_remote_code), weights


def _fit(known: Tensor, finished: Tensor) -> tuple[float, float | None] | None:
    """The scale and cap with finished = cap * tanh(scale * known / cap), if there are such."""
    known, scale = known[: len(finished)], float(f"{finished[0] / _TINY:.7g}")
    cap = float(finished[1]) if finished[1] < 0.5 * scale * _HUGE else None
    expected = scale * known if cap is None else cap * torch.tanh(scale * known / cap)
    return (scale, cap) if torch.allclose(finished, expected, rtol=1e-4, atol=1e-4) else None
