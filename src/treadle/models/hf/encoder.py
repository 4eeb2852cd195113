"""A Hugging Face encoder, bare or with its class head. B rows, T slots, N documents, C classes."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.models.base import Model, Output
from treadle.models.cache import Cache
from treadle.models.folder import LoadOptions, read_tokenizer
from treadle.models.hf.base import HFModel, empty_module, has_class_head, read_hf_weights
from treadle.models.parameters import Role, Spec, set_spec, specs
from treadle.models.weights import LazyStateDict, model_tensors, read_weights
from treadle.ops.attention import Mask, attend
from treadle.ops.layers import product_dtype
from treadle.ops.loss import Head

PACKED = ("bert", "distilbert", "electra", "roberta", "xlm-roberta", "camembert")
"""Families that take a packed row as it is, with treadle's attention. The others get a padded row a document."""
BLIND_TO_PADDING = (*PACKED, "albert", "deberta", "deberta-v2", "modernbert", "mpnet")
"""Families whose outputs are known not to depend on padding. MobileBERT's, ConvBERT's and FNet's do."""


class HFEncoder(HFModel):
    """With labels, its hidden state at a document's first slot is the logits, as each family has a head of its own."""

    causal = False

    def __init__(self, inner: Any, folder: Path, trusted: bool, dropout: float = 0.0) -> None:
        super().__init__(inner, folder, trusted)
        self.config = inner.config
        self.trusted = trusted
        self.task = "encoder"
        self.labels: tuple[str, ...] = ()
        if inner is not inner.base_model:
            self.task = "classifier"
            self.labels = tuple(name for _, name in sorted(self.config.id2label.items()))
            self._mark_class_head()
        self.blind_to_padding = self.config.model_type in BLIND_TO_PADDING
        self.use_tokenizer(read_tokenizer(folder))
        self.first_position = _first_position(inner.base_model)
        if self.context_length:
            self.context_length -= self.first_position
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = dropout
            if self.config.model_type == "deberta" and hasattr(module, "q_bias"):
                module.transpose_for_scores = partial(_heads_in_compute_dtype, module)  # type: ignore[assignment]
        if self.config.model_type in PACKED:
            from transformers import AttentionInterface

            AttentionInterface.register("treadle", _attention)
            self.config._attn_implementation = "treadle"

    def use_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """Give the texts of a pair the token types that this tokenizer gives them."""
        self.separator = None
        if tokenizer is not None and getattr(self.config, "type_vocab_size", 0) > 1:
            self.separator = _type_separator(tokenizer)

    def _mark_class_head(self) -> None:
        for name, spec in specs(self).items():
            if spec.role is Role.MATRIX and not name.startswith(f"{self.inner.base_model_prefix}."):
                set_spec(self, name, Spec(Role.HEAD, spec.init))

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        self.inner.training = self.training
        begins = (batch.positions == 0) & batch.real
        begins[0, 0] = True  # a rank with a blank batch must run the model too
        inputs = {"input_ids": batch.tokens}
        if self.separator is not None:
            inputs["token_type_ids"] = _token_types(batch.tokens, begins, self.separator)
        if self.config.model_type in PACKED:
            return Output(self._packed(batch, inputs, begins))
        return Output(self._padded(batch, inputs, begins))

    def _packed(self, batch: Batch, inputs: dict[str, Tensor], begins: Tensor) -> Tensor:
        """One pass over the rows as they are. `begins` [B, T] is True at each document's first token."""
        packing = {"position_ids": batch.positions + self.first_position, "mask": Mask(batch.documents, causal=False)}
        if not self.labels:
            return self.inner(**inputs, **packing).last_hidden_state

        def one_row_a_document(_module: Any, _inputs: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[begins][:, None]  # heads read a row's first slot

        base = self.inner.base_model
        layers = base.encoder if hasattr(base, "encoder") else base.transformer
        with layers.register_forward_hook(one_row_a_document):
            logits = self.inner(**inputs, **packing).logits  # [N, C]
        return logits.new_zeros(*begins.shape, len(self.labels)).index_put((begins,), logits)

    def _padded(self, batch: Batch, inputs: dict[str, Tensor], begins: Tensor) -> Tensor:
        """Documents of like length run together, so little is spent on padding. A family that reads it gets none."""
        starts = begins.flatten().nonzero()[:, 0]  # [N]
        document_of_slot = begins.flatten().cumsum(0) - 1
        lengths = document_of_slot[batch.real.flatten()].bincount(minlength=1).clamp(min=1)  # [N]
        if not self.blind_to_padding:
            buckets = lengths
        elif self.is_sharded():
            buckets = torch.zeros_like(lengths)
        else:
            buckets = (1.5 * lengths.log2()).long()  # lengths within a factor of 1.6
        places = []
        results = []
        for bucket in buckets.unique():
            members = buckets == bucket
            offsets = torch.arange(int(lengths[members].max()), device=starts.device)
            inside = offsets < lengths[members, None]
            slots = starts[members, None] + offsets * inside  # padding repeats a document's first token
            rows = {name: values.flatten()[slots] for name, values in inputs.items()}
            output = self.inner(**rows, attention_mask=inside.long())
            if self.labels:
                places.append(starts[members])
                results.append(output.logits)
            else:
                places.append(slots[inside])
                results.append(output.last_hidden_state[inside])
        hidden = results[0].new_zeros(begins.numel(), results[0].shape[-1])
        return hidden.index_put((torch.cat(places),), torch.cat(results)).unflatten(0, begins.shape)

    def has_fixed_shapes(self) -> bool:
        return self.config.model_type in PACKED

    def head(self) -> Head:
        return Head(torch.eye(len(self.labels), device=next(self.parameters()).device))

    @property
    def problem_type(self) -> str:
        """What the class head's outputs mean, as transformers' pipeline reads them."""
        if self.config.problem_type != "regression" and len(self.labels) == 1:
            return "multi_label_classification"
        return self.config.problem_type or "single_label_classification"

    def for_labels(self, labels: Sequence[str], dropout: float, weights: LazyStateDict) -> tuple[Model, LazyStateDict]:
        """The same encoder as a classifier. A class head is kept only if it has these very labels."""
        config = type(self.config).from_dict(self.config.to_dict())
        config.id2label = dict(enumerate(labels))
        config.label2id = {name: number for number, name in enumerate(labels)}
        config.problem_type = "single_label_classification"
        inner = empty_module("AutoModelForSequenceClassification", config, self.trusted)
        inner.config.architectures = [type(inner).__name__]
        model = HFEncoder(inner, self.folder, self.trusted, dropout)
        prefix = f"{inner.base_model_prefix}."
        if not self.labels:
            weights = {prefix + name: read for name, read in weights.items()}
        elif tuple(labels) != self.labels:
            weights = {name: read for name, read in weights.items() if name.startswith(prefix)}
        return model, {name: weights[name] for name in model_tensors(model) if name in weights}

    def described(self, tokenizer: Tokenizer, limit: int) -> Tokenizer:
        """The tokenizer, with what a pipeline must be told to feed the model as training did."""
        names = ["input_ids", "attention_mask"]
        if self.separator is not None:
            names.insert(1, "token_type_ids")
        described = copy.copy(tokenizer)
        described.config = tokenizer.config | {"model_max_length": limit, "model_input_names": names}
        return described


def open_encoder(folder: Path, config: Any, options: LoadOptions) -> tuple[Model, LazyStateDict]:
    if has_class_head(config):
        inner = empty_module("AutoModelForSequenceClassification", config, options.trust_remote_code)
    else:
        inner = empty_module("AutoModel", config, options.trust_remote_code)
        if getattr(inner, "pooler", None) and not any("pooler." in name for name in read_weights(folder)):
            inner.pooler = None  # masked-token training leaves none
    weights = read_hf_weights(inner, folder, others_allowed=True)
    return HFEncoder(inner, folder, options.trust_remote_code), weights


def _attention(
    _module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, *, mask: Mask, scaling: float, dropout: float, **_rest: Any
) -> tuple[Tensor, None]:
    """q, k, v [B, H, T, E] -> [B, T, H, E]"""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return attend(q, k, v, mask, scale=scaling, dropout=dropout), None


def _heads_in_compute_dtype(attention: Any, x: Tensor) -> Tensor:
    """The first DeBERTa masks its scores with the lowest value of its queries' dtype, which must be theirs too.

    Under autocast, adding its fp32 `q_bias` would make the queries fp32, and that value would overflow.
    """
    return type(attention).transpose_for_scores(attention, x.to(product_dtype(x)))


def _first_position(base_model: Any) -> int:
    """RoBERTa and its kin count positions from just after the padding id."""
    embeddings = getattr(base_model, "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    padding_id = getattr(table, "padding_idx", None)
    return 0 if padding_id is None else padding_id + 1


def _token_types(tokens: Tensor, begins: Tensor, separator: int) -> Tensor:
    """[B, T] 0 up to and including each document's first separator, and 1 after it."""
    is_separator = (tokens == separator).long()
    separators_before = is_separator.cumsum(1) - is_separator
    before_document = (separators_before * begins).cummax(1).values
    return (separators_before > before_document).long()


def _type_separator(tokenizer: Tokenizer) -> int | None:
    """The id after which a pair's tokens are of the second type, if the model's tokenizer tells types apart."""
    if "token_type_ids" not in tokenizer.config.get("model_input_names", ["token_type_ids"]):
        return None
    pair = tokenizer.backend.encode("", "a")
    if 1 not in pair.type_ids[1:]:
        return None
    return pair.ids[pair.type_ids.index(1) - 1]
