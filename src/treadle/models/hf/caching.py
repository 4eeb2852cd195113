"""Running a transformers model from treadle's cache. B rows, T new tokens, D width.

Before each pass, the rows' past is laid out as transformers' own batched generation has it, padded on the left. What
the pass adds is stored in treadle's cache, so rows can come, go and share a prefix as they do for any other model.
"""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.errors import notice
from treadle.models.cache import Cache
from treadle.ops.layers import product_dtype

Run = Callable[..., tuple[Tensor, Any]]
"""From tokens [B, T] and the model's keyword arguments to its hidden states [B, T, D] and its output."""
Runner = Callable[[Run, Any, Batch, Cache], Tensor]
"""Gives the hidden states [B, T, D] of a batch that continues the cache's rows."""

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What transformers' models call their cache, in their arguments and in their outputs."""
_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
"""The layers of a transformers cache that hold only keys, values, and convolution and recurrent states."""
_TESTED_TYPES = ("llama", "qwen3_5_text")
"""These need no trial. A writer, which cannot do without the batched path, is built on no others."""


def choose_runner(run: Run, inner: Any) -> Runner:
    """The fastest way that is right for this model. Architectures differ too much to tell without trying."""
    with contextlib.suppress(Exception):  # a model that expects another kind of cache can fail in any way
        if all(type(layer).__name__ in _KNOWN_LAYERS for layer in _empty_cache(inner).layers):
            if inner.config.model_type in _TESTED_TYPES:
                return run_batched
            for runner in (run_batched, run_stepwise):
                if _passes_trial(runner, run, inner):
                    return runner
    notice(f"{type(inner).__name__} has a cache of its own kind, so it runs one sequence at a time.")
    return run_alone


def _passes_trial(runner: Runner, run: Run, inner: Any) -> bool:
    """Two rows of unequal length, fed in three pieces, must give the hidden states of one plain pass."""
    table = inner.get_input_embeddings().weight
    tokens = (torch.arange(18).view(2, 9) * 7 + 3) % len(table)
    expected = run(tokens.to(table.device), use_cache=False)[0].float()
    tolerance = 1e-3 if product_dtype(table) == torch.float32 else 0.05
    cache = Cache()
    for spans in ([(0, 5), (0, 2)], [(5, 8), (2, 6)], [(8, 9), (6, 7)]):
        batch = Batch.of_documents([tokens[row, start:stop].tolist() for row, (start, stop) in enumerate(spans)])
        batch = replace(batch, positions=batch.positions + torch.tensor(spans)[:, :1])
        hidden = runner(run, inner, batch.to(table.device), cache)
        for row, (start, stop) in enumerate(spans):
            wanted = expected[row, start:stop]
            if not (hidden[row, : stop - start] - wanted).norm() <= tolerance * wanted.norm():
                return False
    return True


def run_batched(run: Run, inner: Any, batch: Batch, cache: Cache) -> Tensor:
    """All rows in one pass, or for a recurrent model in as few as their shapes allow."""
    if not any(hasattr(layer, "recurrent_states") for layer in _empty_cache(inner).layers):
        return _run_rows(run, inner, batch, cache, cache.rows or range(len(batch)))
    # Padding would enter a recurrent state. So only rows of one shape run together, as all do that take one token.
    parts = defaultdict(list)
    for member, (start, count) in enumerate(_shapes(batch)):
        takes_one_more = start > 0 and count == 1
        parts[0, count, None if takes_one_more else start].append(member)
    return _run_parts(run, inner, batch, cache, parts)


def run_stepwise(run: Run, inner: Any, batch: Batch, cache: Cache) -> Tensor:
    """For a model that goes on from its state only a token at a time, as Mamba does."""
    parts = defaultdict(list)
    for member, (start, count) in enumerate(_shapes(batch)):
        if start == 0:
            parts[0, count, "new"].append(member)
        else:
            for column in range(count):
                parts[column, column + 1, "more"].append(member)
    return _run_parts(run, inner, batch, cache, parts)


def _shapes(batch: Batch) -> Iterator[tuple[int, int]]:
    """Each row's first position, and its number of tokens."""
    return zip(batch.positions[:, 0].tolist(), batch.real.sum(1).tolist(), strict=True)


def _run_parts(run: Run, inner: Any, batch: Batch, cache: Cache, parts: Mapping[tuple, list[int]]) -> Tensor:
    """A pass for each part, in order. Its key begins with the columns that it covers, and its value is its rows."""
    rows = list(cache.rows or range(len(batch)))
    hidden = None
    for (first, stop, _), members in parts.items():
        part = _run_rows(run, inner, batch[members].slots(first, stop), cache, [rows[member] for member in members])
        if hidden is None:
            hidden = part.new_zeros(*batch.tokens.shape, part.shape[-1])
        hidden[members, first:stop] = part
    assert hidden is not None
    return hidden


def _run_rows(run: Run, inner: Any, batch: Batch, cache: Cache, rows: Sequence[int]) -> Tensor:
    """One pass. `theirs` is a transformers cache, filled with these rows' past, that passes on what it is given."""
    starts = cache.begin(batch, rows)
    theirs = _empty_cache(inner)
    arguments = inspect.signature(inner.forward).parameters
    options = {_cache_argument(inner): theirs}
    if "position_ids" in arguments:
        options["position_ids"] = batch.positions
    if starts is not None:
        _restore(theirs, cache, rows, max(starts))
        if cache.state and min(starts) < max(starts):
            columns = torch.arange(-max(starts), batch.tokens.shape[1], device=batch.tokens.device)
            options["attention_mask"] = (columns >= -batch.positions[:, :1]).long()

    their_update = theirs.update

    def update(keys: Tensor, values: Tensor, layer_idx: int, *more: Any, **keywords: Any) -> Any:
        cache.write((layer_idx, "k"), keys.transpose(1, 2))
        cache.write((layer_idx, "v"), values.transpose(1, 2))
        return their_update(keys, values, layer_idx, *more, **keywords)

    theirs.update = update
    hidden, _ = run(batch.tokens, use_cache=True, **options)
    del theirs.update  # a circle of references, which would keep this pass's copy of the past alive
    _store_recurrent(theirs, cache, rows)
    return hidden


def _restore(theirs: Any, cache: Cache, rows: Sequence[int], width: int) -> None:
    for number, layer in enumerate(theirs.layers):
        if (number, "k") in cache.state:
            keys = cache.left_padded((number, "k"), width)
            values = cache.left_padded((number, "v"), width)
            layer.update(keys.transpose(1, 2), values.transpose(1, 2))
    key: Any
    for key in cache.recurrent.get(rows[0], {}):
        number, kind, index = key
        stacked = torch.stack([cache.recurrent[row][key] for row in rows])
        layer = theirs.layers[number]
        if kind == "conv_states":
            layer.update_conv_state(stacked, state_idx=index)
        else:
            layer.update_recurrent_state(stacked, state_idx=index)


def _store_recurrent(theirs: Any, cache: Cache, rows: Sequence[int]) -> None:
    states: dict[Hashable, Tensor] = {}
    for number, layer in enumerate(theirs.layers):
        for kind in ("conv_states", "recurrent_states"):
            for index, stacked in getattr(layer, kind, {}).items():
                if stacked is not None:
                    states[number, kind, index] = stacked
    if states:
        for member, row in enumerate(rows):
            cache.recurrent[row] = {key: stacked[member] for key, stacked in states.items()}


def run_alone(run: Run, inner: Any, batch: Batch, cache: Cache) -> Tensor:
    """[1, T, D] of one row, through whatever cache the model makes. If it makes none, all the tokens run again."""
    cache.most_rows = 1
    starts = cache.begin(batch)
    all_tokens = cache.extend("tokens", batch.tokens)
    own_cache: Any = cache.recurrent.get(0)
    if own_cache and starts is not None and batch.tokens.shape[1] == 1:
        hidden, output = run(batch.tokens, use_cache=True, **own_cache)
    else:
        hidden, output = run(all_tokens, use_cache=True)
    argument = _cache_argument(inner)
    returned = [name for name in _CACHE_NAMES if name in output.keys()]  # noqa: SIM118
    cache.recurrent[0] = {argument: output[returned[0]]} if argument and returned else {}
    return hidden[:, -batch.tokens.shape[1] :]


def _cache_argument(inner: Any) -> str:
    """Empty if the model takes no cache."""
    arguments = inspect.signature(inner.forward).parameters
    return next((name for name in _CACHE_NAMES if name in arguments), "")


def _empty_cache(inner: Any) -> Any:
    from transformers import DynamicCache

    return DynamicCache(config=inner.config)
