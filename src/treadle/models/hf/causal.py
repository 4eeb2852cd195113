"""Any causal model that transformers has, behind treadle's interface. B rows, T slots, D width, V vocabulary."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batch import Batch
from treadle.errors import InputError
from treadle.models.base import Model, Output
from treadle.models.cache import Cache
from treadle.models.folder import LoadOptions
from treadle.models.hf import caching
from treadle.models.hf.base import HFModel, empty_module, read_hf_weights
from treadle.models.weights import LazyStateDict
from treadle.ops.attention import Mask
from treadle.ops.loss import Head

_TINY = 2.0**-10
"""A logit that no cap changes, so that it shows the scale."""
_HUGE = 2.0**20
"""A logit that any cap cuts, so that it shows the cap."""


class LogitTransform(NamedTuple):
    """What a model does to its head's output: cap * tanh(scale * logits / cap), or without a cap scale * logits."""

    scale: float = 1.0
    cap: float | None = None


class HFCausalLM(HFModel):
    """Each document of a packed row runs as a row of its own. That isolates it from attention, convolution and
    recurrence alike, whatever masks the model honours, at a cost that follows the documents' lengths."""

    logit_transform: LogitTransform | None = None
    """The first forward pass measures it."""
    cached_runner: caching.Runner | None = None
    """The first pass with a cache chooses it."""

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        if cache is not None:
            if self.cached_runner is None:
                self.cached_runner = caching.choose_runner(self._run, self.inner)
            return Output(self.cached_runner(self._run, self.inner, batch, cache))
        device = batch.tokens.device
        documents = batch.documents.cpu()
        if not batch.real.any():  # a rank with a blank batch must run the model too
            documents = torch.zeros_like(documents)
        # Documents of like length form a bucket, and run together as its rows.
        slots, places, lengths = Mask(documents).buckets
        shapes = [(len(bucket), int(bucket[0])) for bucket in lengths]
        pieces = batch.tokens.flatten()[slots.to(device)].split([rows * width for rows, width in shapes])
        buckets = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        if self.is_sharded():
            states = self._run_together(buckets)
        else:
            states = [self._run(bucket, use_cache=False)[0] for bucket in buckets]
        hidden = torch.cat([state.flatten(0, 1) for state in states]).index_select(0, places.to(device))
        return Output(hidden.unflatten(0, batch.tokens.shape))

    def head(self) -> Head:
        """The scale is already in the hidden states, so only the bias needs it."""
        layer = self.inner.get_output_embeddings()
        scale, cap = self.logit_transform or LogitTransform()
        bias = getattr(layer, "bias", None)
        if bias is not None:
            bias = bias * scale
        return Head(layer.weight, bias, cap)

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, so that a result does not depend on how the documents are packed or split."""
        return super().train(False)

    def _run_together(self, buckets: list[Tensor]) -> list[Tensor]:
        """Each bucket's hidden states, from one pass over all of them, padded to the width of the first."""
        width = buckets[0].shape[1]
        padded = torch.cat([F.pad(bucket, (0, width - bucket.shape[1])) for bucket in buckets])
        hidden, _ = self._run(padded, use_cache=False)
        parts = hidden.split([len(bucket) for bucket in buckets])
        return [part[:, : bucket.shape[1]] for part, bucket in zip(parts, buckets, strict=True)]

    def _run(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Any]:
        """tokens [B, T] -> what enters the head [B, T, D], already scaled, and the model's output.

        The head gets a single slot, so the full logits never exist. Its output is replaced by known values, and what
        the model makes of those shows its `LogitTransform`.
        """
        head = self.inner.get_output_embeddings()
        probe = torch.linspace(-30, 30, len(head.weight), device=tokens.device)
        probe[0] = _TINY
        probe[1] = _HUGE
        head_inputs = []

        def intercept(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            head_inputs.append(inputs[0])
            return inputs[0][:1, :1].detach()

        with (
            head.register_forward_pre_hook(intercept),
            head.register_forward_hook(lambda *_: probe.clone()[None, None]),
        ):
            output = self.inner(input_ids=tokens, **options)
        if self.logit_transform is None and len(head_inputs) == 1:
            self.logit_transform = _fit_transform(probe, output.logits.detach().flatten().float())
        if self.logit_transform is None:
            raise InputError(
                f"{type(self.inner).__name__} does more to its logits than a linear head with a scale and a cap, "
                "which is all that treadle's loss can follow. Choose another model."
            )
        return head_inputs[0] * self.logit_transform.scale, output


def open_causal(folder: Path, config: Any, options: LoadOptions) -> tuple[Model, LazyStateDict]:
    inner = empty_module("AutoModelForCausalLM", config, options.trust_remote_code)
    if inner.get_output_embeddings() is None:
        raise InputError(f"{folder}: the model does not say which layer is its head. Choose another model.")
    weights = read_hf_weights(inner, folder, others_allowed=options.task_heads)
    return HFCausalLM(inner, folder, options.trust_remote_code), weights


def _fit_transform(probe: Tensor, logits: Tensor) -> LogitTransform | None:
    """The scale and cap that turn `probe` into `logits`, if there are such."""
    probe = probe[: len(logits)]
    scale = float(f"{logits[0] / _TINY:.7g}")  # to the digits of fp32
    if logits[1] < 0.5 * scale * _HUGE:
        cap = float(logits[1])
        expected = cap * torch.tanh(scale * probe / cap)
    else:
        cap = None
        expected = scale * probe
    if not torch.allclose(logits, expected, rtol=1e-4, atol=1e-4):
        return None
    return LogitTransform(scale, cap)
