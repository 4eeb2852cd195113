"""--add-tokens: new tokens in the tokenizer, and rows for them in the embedding and the head."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.errors import SettingsError, notice
from treadle.models.base import Model
from treadle.models.decoder.model import Decoder
from treadle.models.folder import ModelFiles
from treadle.models.hf.causal import HFCausalLM
from treadle.models.moe.model import Moe
from treadle.models.token_rows import vocabulary_layers
from treadle.models.weights import lazy_apply, model_tensors

NewRows = Mapping[int, Sequence[int]]
"""For each new token's id, the ids of the pieces that spelled it before."""


def add_tokens(files: ModelFiles, texts: Sequence[str]) -> ModelFiles:
    """Tokens that the tokenizer has already stay as they are."""
    tokenizer = files.tokenizer
    assert tokenizer is not None
    known = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    if known.intersection(texts):
        notice(f"The model already has {' '.join(text for text in texts if text in known)}, so it is not added.")
    texts = [text for text in dict.fromkeys(texts) if text not in known]
    for text in texts:
        if tokenizer.backend.token_to_id(text) is not None:
            raise SettingsError(
                f"--add-tokens {text} is an ordinary token of {tokenizer.name}, and adding it would change how words "
                f"that contain it are split. Choose a text that stands out, such as <|{text}|>."
            )
    if not texts:
        return files
    if files.model.borrowed():
        raise SettingsError("--add-tokens cannot extend an adapter. Merge it first with `treadle export`.")

    extended = tokenizer.with_tokens(texts)
    rows = {}
    for text in texts:
        [token] = extended.encode(text)
        rows[token] = [piece for piece in tokenizer.encode(text) if piece < files.model.vocab_size]
    notice(f"Added {' '.join(texts)} to the vocabulary, from id {min(rows):,} on.")
    return with_new_rows(replace(files, tokenizer=extended), rows)


def with_new_rows(files: ModelFiles, rows: NewRows) -> ModelFiles:
    """A new token's rows start as the mean of its pieces' rows. The model grows only if it has no spare rows."""
    if not rows:
        return files
    size = max(files.model.vocab_size, max(rows) + 1)
    model = _with_vocab_size(files.model, size)
    weights = dict(files.weights)
    before = model_tensors(files.model)
    matrices = {f"{layer}.weight" for layer in vocabulary_layers(model)}
    for name, tensor in model_tensors(model).items():
        if name in weights and (name in matrices or tensor.shape != before[name].shape):
            weights[name] = lazy_apply(partial(_extended, len(tensor), rows), weights[name])
    return replace(files, model=model, weights=weights, new_rows=rows)


def _with_vocab_size(model: Any, size: int) -> Model:
    resized: Model
    if isinstance(model, HFCausalLM):
        config = copy.deepcopy(model.inner.config)
        config.get_text_config().vocab_size = size
        resized = model.with_config(config)
    elif type(model) in (Decoder, Moe):
        resized = type(model)(replace(model.config, vocab_size=size))
    else:
        raise SettingsError("--add-tokens cannot extend the vocabulary of a looped or a changed model. Leave it out.")
    resized.generation_config = model.generation_config
    resized.quantized_layers = model.quantized_layers
    return resized


def _extended(size: int, rows: NewRows, table: Tensor) -> Tensor:
    """table [V, ...] -> [size, ...]. A row that no new token needs, or one without pieces, gets the mean row."""
    mean = table.mean(0, keepdim=True, dtype=torch.float32).to(table.dtype)
    extended = torch.cat([table, mean.expand(size - len(table), *table.shape[1:])])
    for token, pieces in rows.items():
        if pieces:
            extended[token] = table[list(pieces)].float().mean(0)
    return extended
