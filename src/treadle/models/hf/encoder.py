"""A Hugging Face encoder, bare or with its class head. B rows, T slots, N documents, C classes."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.models.base import Model, Output
from treadle.models.cache import Cache
from treadle.models.folder import LoadOptions
from treadle.models.hf.base import HFModel, skeleton, stored_weights
from treadle.models.parameters import Role, Spec, set_spec, specs
from treadle.models.weights import LazyStateDict, model_tensors, read_weights
from treadle.ops.attention import Mask, attend
from treadle.ops.loss import Head

CLASSIFYING = "ForSequenceClassification"
PACKED = ("bert", "distilbert", "electra", "roberta", "xlm-roberta", "camembert")
"""Families that take a packed row as it is, with treadle's attention. The others get a padded row a document."""


class HFEncoder(HFModel):
    """With labels, its hidden state at a document's first slot is the logits, as each family has a head of its own."""

    causal = False

    def __init__(self, inner: Any, folder: Path, trusted: bool, dropout: float = 0.0) -> None:
        super().__init__(inner, folder, trusted)
        self.config, self.folder, self.trusted = inner.config, folder, trusted
        classifies = inner is not inner.base_model
        self.labels = tuple(name for _, name in sorted(self.config.id2label.items())) if classifies else ()
        self.task = "classifier" if classifies else "encoder"
        self.separator = _type_separator(folder) if getattr(self.config, "type_vocab_size", 0) > 1 else None
        table = getattr(getattr(inner.base_model, "embeddings", None), "position_embeddings", None)
        self.first_position = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
        self.context_length = self.context_length and self.context_length - self.first_position
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = dropout
        for name, spec in specs(self).items() if classifies else ():
            if spec.role is Role.MATRIX and not name.startswith(f"{inner.base_model_prefix}."):
                owner, _, own_name = name.rpartition(".")
                set_spec(self.get_submodule(owner), own_name, Spec(Role.HEAD, spec.init))
        if self.config.model_type in PACKED:
            from transformers import AttentionInterface

            AttentionInterface.register("treadle", _attention)
            self.config._attn_implementation = "treadle"

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        self.inner.training = self.training
        begins = (batch.positions == 0) & batch.real
        begins[0, 0] = True  # a rank with a blank batch must run the model too
        inputs = {"input_ids": batch.tokens}
        if self.separator is not None:
            seps = (batch.tokens == self.separator).long()
            before = seps.cumsum(1) - seps
            inputs["token_type_ids"] = (before > (before * begins).cummax(1).values).long()
        run = self._packed if self.config.model_type in PACKED else self._padded
        return Output(run(batch, inputs, begins))

    def _packed(self, batch: Batch, inputs: dict[str, Tensor], begins: Tensor) -> Tensor:
        more = {"position_ids": batch.positions + self.first_position, "mask": Mask(batch.documents, causal=False)}
        if not self.labels:
            return self.inner(**inputs, **more).last_hidden_state

        def one_row_a_document(_module: Any, _inputs: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[begins][:, None]  # heads read a row's first slot

        base = self.inner.base_model
        with (base.encoder if hasattr(base, "encoder") else base.transformer).register_forward_hook(one_row_a_document):
            logits = self.inner(**inputs, **more).logits  # [N, C]
        return logits.new_zeros(*begins.shape, len(self.labels)).index_put((begins,), logits)

    def _padded(self, batch: Batch, inputs: dict[str, Tensor], begins: Tensor) -> Tensor:
        """Documents of like length run together, so little is spent on padding."""
        starts = begins.flatten().nonzero()[:, 0]
        lengths = (begins.flatten().cumsum(0) - 1)[batch.real.flatten()].bincount(minlength=1).clamp(min=1)
        groups = (1.5 * lengths.log2()).long()
        if any(hasattr(block, "reshard") for block in self.blocks()):  # sharded blocks must all run equally often
            groups = torch.zeros_like(groups)
        places, results = [], []
        for group in (groups == number for number in groups.unique()):
            offsets = torch.arange(int(lengths[group].max()), device=starts.device)
            inside = offsets < lengths[group, None]
            slots = starts[group, None] + offsets * inside
            output = self.inner(
                **{name: x.flatten()[slots] for name, x in inputs.items()}, attention_mask=inside.long()
            )
            places.append(starts[group] if self.labels else slots[inside])
            results.append(output.logits if self.labels else output.last_hidden_state[inside])
        hidden = results[0].new_zeros(begins.numel(), results[0].shape[-1])
        return hidden.index_put((torch.cat(places),), torch.cat(results)).unflatten(0, begins.shape)

    def head(self) -> Head:
        return Head(torch.eye(len(self.labels), device=next(self.parameters()).device))

    def get_submodule(self, target: str) -> nn.Module:
        """ModernBERT has a child named `head`, which the method above would hide."""
        return self.inner.get_submodule(target) if target else self

    def for_labels(self, labels: Sequence[str], dropout: float, weights: LazyStateDict) -> tuple[Model, LazyStateDict]:
        """The same encoder as a classifier. A class head is kept only if it has these very labels."""
        config = type(self.config).from_dict(self.config.to_dict())
        config.id2label, config.label2id = dict(enumerate(labels)), {name: n for n, name in enumerate(labels)}
        config.problem_type = "single_label_classification"
        inner = skeleton(f"AutoModel{CLASSIFYING}", config, self.trusted)
        inner.config.architectures = [type(inner).__name__]
        model, prefix = HFEncoder(inner, self.folder, self.trusted, dropout), f"{inner.base_model_prefix}."
        if not self.labels:
            weights = {prefix + name: read for name, read in weights.items()}
        elif tuple(labels) != self.labels:
            weights = {name: read for name, read in weights.items() if name.startswith(prefix)}
        return model, {name: weights[name] for name in model_tensors(model) if name in weights}

    def described(self, tokenizer: Tokenizer, limit: int) -> Tokenizer:
        """The tokenizer, with what a pipeline must be told to feed the model as training did."""
        names = ["input_ids", *["token_type_ids"] * (self.separator is not None), "attention_mask"]
        described = copy.copy(tokenizer)
        described.config = tokenizer.config | {"model_max_length": limit, "model_input_names": names}
        return described


def open_encoder(folder: Path, config: Any, options: LoadOptions) -> tuple[Model, LazyStateDict]:
    classifies = any(name.endswith(CLASSIFYING) for name in config.architectures or ()) and config.num_labels > 1
    inner = skeleton("AutoModel" + CLASSIFYING * classifies, config, options.trust_remote_code)
    if getattr(inner, "pooler", None) and not classifies and not any("pooler." in n for n in read_weights(folder)):
        inner.pooler = None  # masked-token training leaves none
    weights = stored_weights(inner, folder, others_allowed=True)
    return HFEncoder(inner, folder, options.trust_remote_code), weights


def _attention(
    _module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, *, mask: Mask, scaling: float, dropout: float, **_rest: Any
) -> tuple[Tensor, None]:
    """q, k, v [B, H, T, E] -> [B, T, H, E]"""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return attend(q, k, v, mask, scale=scaling, dropout=dropout), None


def _type_separator(folder: Path) -> int | None:
    """The id after which a pair's tokens are of the second type, if the model's tokenizer tells types apart."""
    if not (folder / "tokenizer.json").exists():
        return None
    pair = Tokenizer.load(folder).backend.encode("", "a")
    return pair.ids[pair.type_ids.index(1) - 1] if 1 in pair.type_ids[1:] else None
