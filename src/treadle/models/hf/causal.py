"""Any causal model that transformers has, behind treadle's interface. B rows, T slots, D width, V vocabulary."""

import functools
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batch import PADDING, Batch, host_copy
from treadle.errors import InputError, notice
from treadle.models.base import Model, Output
from treadle.models.cache import Cache
from treadle.models.folder import LoadOptions
from treadle.models.hf import caching, packing
from treadle.models.hf.balancing import balancing_loss
from treadle.models.hf.base import HFModel, empty_module, read_hf_weights
from treadle.models.hf.rotary import frequencies_by_document, length_dependent_layers
from treadle.models.sharing import shared_prefix
from treadle.models.weights import LazyStateDict
from treadle.ops import device as devices
from treadle.ops.attention import Mask
from treadle.ops.loss import Head
from treadle.ops.prefix import SharedPrefix
from treadle.ops.twins import slow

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
    recurrence alike, whatever masks the model honours, at a cost that follows the documents' lengths.

    The families of `packing` take the packed row itself, on an accelerator or where documents share their prompt.
    """

    logit_transform: LogitTransform | None = None
    """The first forward pass measures it."""
    cached_runner: caching.Runner | None = None
    """The first pass with a cache chooses it."""
    balances_experts: bool = False
    """Return the load-balancing loss of a mixture of experts as the output's penalty."""

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        if cache is not None:
            if self.cached_runner is None:
                self.cached_runner = caching.choose_runner(self._run, self.inner)
            return Output(self.cached_runner(self._run, self.inner, batch, cache))
        if packing.takes_packed_rows(self.inner) and not slow():
            prefix = None if batch.groups is None else shared_prefix(self, batch, cache)
            if prefix is not None or devices.is_accelerator(batch.tokens.device):
                return self._run_packed(batch, prefix)
        return self._run_unpacked(batch)

    def has_fixed_shapes(self) -> bool:
        return packing.takes_packed_rows(self.inner) and self.inner.config.model_type in packing.DENSE_FAMILIES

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

    def _run_packed(self, batch: Batch, prefix: SharedPrefix | None) -> Output:
        """One pass over the rows as they are, with treadle's attention."""
        inputs = batch if prefix is None else prefix.inputs(batch)
        options = packing.packed_inputs(self.inner.config, inputs, prefix)
        if self.balances_experts:
            options["output_router_logits"] = True
        hidden, output = self._run(inputs.tokens, use_cache=False, **options)
        if prefix is not None:
            hidden = prefix.expand(hidden)
        if not self.balances_experts:
            return Output(hidden)
        router_logits = output.router_logits
        if prefix is not None:
            router_logits = [prefix.expand(logits[None]) for logits in router_logits]
        # For each flat slot, the number of its document in the whole batch.
        begins = F.pad(batch.documents[:, 1:] != batch.documents[:, :-1], (1, 0), value=True).flatten()
        documents = (begins.cumsum(0) - 1).where(batch.real.flatten(), PADDING)
        return Output(hidden, penalty=balancing_loss(router_logits, documents, self.inner.num_experts_per_tok))

    def _run_unpacked(self, batch: Batch) -> Output:
        """Each document runs as a row of its own. Documents of like length form a bucket, and run together."""
        device = batch.tokens.device
        documents = host_copy(batch.documents)
        if documents is None:
            documents = batch.documents.cpu()
        if (documents == PADDING).all():  # a rank with a blank batch must run the model too
            documents = torch.zeros_like(documents)

        slots, places, lengths = Mask(documents).buckets
        shapes = [(len(bucket), int(bucket[0])) for bucket in lengths]  # its documents, and the longest one's length
        tokens = batch.tokens.flatten()[devices.send(slots, device)]
        pieces = tokens.split([rows * width for rows, width in shapes])
        buckets = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]

        if self.is_sharded():
            states, penalty = self._run_together(buckets, torch.cat(lengths))
        else:
            results = [self._run_rows(*bucket) for bucket in zip(buckets, lengths, strict=True)]
            states = [state for state, _ in results]
            penalty = torch.stack([loss for _, loss in results]).sum()

        hidden = torch.cat([state.flatten(0, 1) for state in states])  # [all the buckets' slots, D]
        hidden = hidden.index_select(0, devices.send(places, device)).unflatten(0, batch.tokens.shape)  # [B, T, D]
        if not self.balances_experts:
            return Output(hidden)
        return Output(hidden, penalty=penalty * batch.real.any())

    def _run_together(self, buckets: list[Tensor], lengths: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each bucket's hidden states, from one pass over all of them, padded to the width of the first."""
        width = buckets[0].shape[1]
        padded = torch.cat([F.pad(bucket, (0, width - bucket.shape[1])) for bucket in buckets])
        hidden, penalty = self._run_rows(padded, lengths)
        parts = hidden.split([len(bucket) for bucket in buckets])
        return [part[:, : bucket.shape[1]] for part, bucket in zip(parts, buckets, strict=True)], penalty

    def _run_rows(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """tokens [B, T] of a padded document a row, and their lengths [B] -> hidden states and the balancing loss."""
        options = {"output_router_logits": True} if self.balances_experts else {}
        with frequencies_by_document(self._length_dependent_layers, lengths[:, None]):
            hidden, output = self._run(tokens, use_cache=False, **options)
        if not self.balances_experts:
            return hidden, hidden.new_zeros(())
        is_real = torch.arange(tokens.shape[1]) < lengths[:, None]
        documents = torch.arange(len(tokens))[:, None].where(is_real, PADDING).flatten().to(tokens.device)
        return hidden, balancing_loss(output.router_logits, documents, self.inner.num_experts_per_tok)

    @functools.cached_property
    def _length_dependent_layers(self) -> list[Any]:
        return length_dependent_layers(self.inner)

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
    _refuse_bidirectional(folder, config.get_text_config())
    inner = empty_module(_auto_class(config), config, options.trust_remote_code)
    if config.get_text_config() is not config and inner.config.get_text_config() is inner.config:
        notice(
            f"Only the text model of {folder} is used. What is trained or exported from it is a "
            f"{inner.config.model_type}, without the weights that read images or sound."
        )
    if inner.get_output_embeddings() is None:
        raise InputError(f"{folder}: the model does not say which layer is its head. Choose another model.")
    weights = read_hf_weights(inner, folder, others_allowed=options.task_heads)
    return HFCausalLM(inner, folder, options.trust_remote_code), weights


def _refuse_bidirectional(folder: Path, text_config: Any) -> None:
    """Such a model would read the padding after a document, and the very tokens that it is to predict."""
    for key, values in (("use_bidirectional_attention", (True, "all")), ("is_causal", (False,))):
        if getattr(text_config, key, None) in values:
            raise InputError(f"{folder / 'config.json'}: with its {key}, a token sees later ones. Give a causal model.")


def _auto_class(config: Any) -> str:
    """Some models that also read images, such as Mistral 3, are not listed among the causal ones."""
    from transformers.models.auto import modeling_auto

    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not is_causal and config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return "AutoModelForImageTextToText"
    return "AutoModelForCausalLM"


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
