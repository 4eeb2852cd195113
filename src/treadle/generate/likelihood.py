"""How likely a decoder finds given continuations. Those of one context share its computation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.generate.rows import CacheRows
from treadle.models.base import Model
from treadle.ops.loss import chunks

PASSES_IN_A_BATCH = 16
"""Enough to find texts of similar length for each pass. More would only take memory."""


class Continuation(NamedTuple):
    ids: Sequence[int]
    """The context and what follows it. All but the last must fit in the model's context."""
    start: int = 1
    """The first token that is scored, from 1 to the last."""


class Likelihood(NamedTuple):
    logprobs: list[float]
    """Of each scored token."""
    greedy: bool
    """Each of them is the likeliest at its place."""


def likelihoods(
    model: Model,
    continuations: Iterable[Continuation],
    *,
    loops: int | None = None,
    memory: int | None = None,
    computing: Callable[[], AbstractContextManager] = nullcontext,
) -> Iterator[Likelihood]:
    """One for each continuation, in order. They are read a batch at a time. The options are those of `Generator`."""
    with torch.inference_mode(), computing():
        rows = CacheRows(model, loops=loops, memory=memory)
    for batch in _batches(rows, continuations):
        with computing():
            scored = _score(rows, batch)
        yield from scored


def _batches(rows: CacheRows, continuations: Iterable[Continuation]) -> Iterator[list[Continuation]]:
    batch: list[Continuation] = []
    longest = 0
    for continuation in continuations:
        slots = max(longest, len(continuation.ids))
        is_large = len(batch) * slots > PASSES_IN_A_BATCH * rows.limits.pass_tokens
        if is_large or len(batch) >= rows.rows_that_fit(slots):
            yield batch
            batch = []
            longest = 0
        batch.append(continuation)
        longest = max(longest, len(continuation.ids))
    if batch:
        yield batch


@torch.inference_mode()
def _score(rows: CacheRows, batch: Sequence[Continuation]) -> list[Likelihood]:
    has_contexts = any(start > 1 for _, start in batch)
    if rows.uses_cache and has_contexts:
        held_rows, held_slots = rows.cache.shape
        longest = max(len(ids) for ids, _ in batch)
        if len(batch) > held_rows or longest > held_slots:
            rows.resize(len(batch), longest)
        rows.fill({row: ids[: start - 1] for row, (ids, start) in enumerate(batch)})
        states = rows.extend({row: ids[start - 1 : -1] for row, (ids, start) in enumerate(batch)})
    else:
        states = rows.without_cache({row: ids[:-1] for row, (ids, _) in enumerate(batch)})

    targets = [list(ids[start:]) for ids, start in batch]
    hidden = {row: state[-len(targets[row]) :] for row, state in states}
    all_targets = torch.tensor([token for ids in targets for token in ids], device=rows.device)
    logprobs, likeliest = _through_head(rows.model, torch.cat([hidden[row] for row in range(len(batch))]), all_targets)
    sizes = [len(ids) for ids in targets]
    pairs = zip(logprobs.split(sizes), likeliest.split(sizes), strict=True)
    return [Likelihood(values.tolist(), bool(flags.all())) for values, flags in pairs]


def _through_head(model: Model, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """hidden [N, D], targets [N] -> each target's log-probability, and whether it is the likeliest, on the host."""
    head = model.head()
    logprobs = []
    likeliest = []
    for part in chunks(hidden, head):
        table = head.logits(hidden[part]).log_softmax(-1)
        logprobs.append(table.gather(1, targets[part, None])[:, 0])
        likeliest.append(table.amax(-1) == logprobs[-1])
        del table  # so that the next chunk can reuse the memory
    return torch.cat(logprobs).cpu(), torch.cat(likeliest).cpu()
