"""Which tokens each row of a KV cache holds, and the forward passes that add to them. D width."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.errors import notice
from treadle.models.base import Model
from treadle.models.cache import Cache
from treadle.models.changed import Changed
from treadle.ops import device as devices
from treadle.ops.layers import product_dtype

WORTH_WAITING_FOR = 16
"""If a prompt shares this many uncached tokens with another, it waits for that one's pass and then copies them."""
CACHE_SHARE = 0.5
"""Of the spare memory. The rest is for the activations of a pass."""


class Limits(NamedTuple):
    rows: int
    """More sequences at once would take memory and gain little speed."""
    pass_tokens: int
    """The most tokens in one forward pass, unless a single sequence has more."""


CPU_LIMITS = Limits(rows=64, pass_tokens=512)
ACCELERATOR_LIMITS = Limits(rows=512, pass_tokens=8192)


class Prefix(NamedTuple):
    """What every sequence begins with, and a cache whose one row holds it. Another model may have filled it."""

    ids: Sequence[int]
    cache: Cache


class CacheRows:
    """A KV cache with a row for each sequence, and the tokens that each row holds.

    It is valid while the model's weights stay as they are. Call its methods under `torch.inference_mode()`.
    """

    def __init__(
        self,
        model: Model,
        *,
        loops: int | None = None,
        use_cache: bool = True,
        memory: int | None = None,
        most_rows: int | None = None,
        prefix: Prefix | None = None,
    ) -> None:
        """`memory` is how many bytes are spare. By default that is all of the device's, less the weights."""
        self.model = model
        self.loops = loops
        self.prefix = prefix
        self.device = next(model.parameters()).device
        self.limits = ACCELERATOR_LIMITS if devices.is_accelerator(self.device) else CPU_LIMITS
        self.cache = Cache()
        self.tokens = np.zeros((0, 0), np.int32)
        """[rows, slots] like the cache."""
        self.lengths = np.zeros(0, np.int64)
        """[rows] how many of them count."""

        # One token shows whether the model uses a cache at all, and how much memory a token takes there.
        trial = Cache()
        if use_cache:
            self._forward([[0]], [0], trial)
        if isinstance(model, Changed) and (trial.state or trial.recurrent) and not self._cache_agrees():
            notice("This model's own code gives other results with a KV cache, so it runs without one, more slowly.")
            trial = Cache()
        self.uses_cache = bool(trial.state or trial.recurrent)
        self.is_recurrent = bool(trial.recurrent)
        self.most_rows = trial.most_rows or most_rows or self.limits.rows
        self._slot_bytes = trial.bytes_per_slot()
        self._row_bytes = trial.bytes_per_row() + 4 * 4 * model.vocab_size  # drawing holds four copies of the logits
        if memory is None:
            memory = devices.total_memory(self.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
            memory -= sum(parameter.nbytes for parameter in model.parameters())
        self._budget = CACHE_SHARE * memory

    def _cache_agrees(self) -> bool:
        """A block of the user's own may look at earlier tokens in a way that the cache knows nothing of."""
        ids = [number % self.model.vocab_size for number in range(1, 5)]
        whole = self._forward([ids], [0], Cache())[0, -1].float()
        cache = Cache()
        self._forward([ids[:-1]], [0], cache)
        continued = self._forward([ids[-1:]], [len(ids) - 1], cache)[0, -1].float()
        in_fp32 = product_dtype(next(self.model.parameters())) == torch.float32
        tolerance = 1e-4 if in_fp32 else 3e-2
        return bool((continued - whole).norm() <= tolerance * whole.norm())

    def rows_that_fit(self, slots: int) -> int:
        """How many sequences of this length may run together. One always may."""
        fit = int(self._budget // (self._row_bytes + slots * self._slot_bytes))
        return max(1, min(fit, self.most_rows))

    def resize(self, rows: int, slots: int) -> None:
        self.cache.resize(rows, slots)
        kept_rows = min(rows, len(self.lengths))
        kept_slots = min(slots, self.tokens.shape[1])
        tokens = np.zeros((rows, slots), np.int32)
        tokens[:kept_rows, :kept_slots] = self.tokens[:kept_rows, :kept_slots]
        lengths = np.zeros(rows, np.int64)
        lengths[:kept_rows] = self.lengths[:kept_rows]
        lengths[lengths > slots] = 0
        self.tokens = tokens
        self.lengths = lengths

    def copy(self, row: int, source: int, length: int) -> None:
        """Make `row` hold the first tokens of `source`."""
        if row != source and length > 0:
            self.cache.copy_row(row, self.cache, source, length)
            self.tokens[row, :length] = self.tokens[source, :length]
        self.lengths[row] = length

    def fill(self, wanted: Mapping[int, Sequence[int]]) -> None:
        """Make each of these rows hold the given tokens. What they share, or any row holds, is not computed again."""
        waiting = {row: np.array(ids, np.int32) for row, ids in wanted.items()}
        while True:
            for row, ids in waiting.items():
                self._borrow(row, ids)
            waiting = {row: ids for row, ids in waiting.items() if self.lengths[row] < len(ids)}
            if not waiting:
                return
            stops = self._next_stops(waiting)
            if not self.is_recurrent:  # a long prompt runs in parts, so that its activations and masks stay small
                stops = {row: min(stop, self.lengths[row] + self.limits.pass_tokens) for row, stop in stops.items()}
            pieces = {row: waiting[row][self.lengths[row] : stop].tolist() for row, stop in stops.items()}
            for _ in self.extend(pieces):
                pass

    def _borrow(self, row: int, ids: np.ndarray) -> None:
        """Start the row from the longest beginning of `ids` that the cache holds."""
        shared = np.minimum(_common_lengths(self.tokens, ids), self.lengths)
        if self.is_recurrent:
            shared[shared < self.lengths] = 0
        source = row if shared[row] == shared.max() else int(shared.argmax())
        if self.prefix is not None and shared[source] < len(self.prefix.ids):
            length = len(self.prefix.ids)
            self.cache.copy_row(row, self.prefix.cache, 0, length)
            self.tokens[row, :length] = self.prefix.ids
            self.lengths[row] = length
        else:
            self.copy(row, source, int(shared[source]))

    def _next_stops(self, waiting: Mapping[int, np.ndarray]) -> dict[int, int]:
        """The rows that run next, and how far. Of the rows that share a prefix only one runs, to the prefix's end."""
        rows = np.array(list(waiting))
        table = np.full((len(rows), max(map(len, waiting.values()))), -1, np.int32)
        stops: dict[int, int] = {}
        for number, (row, ids) in enumerate(waiting.items()):
            shared = _common_lengths(table[:number], ids)  # the table holds only the rows that run
            enough = min(len(ids), self.lengths[row] + WORTH_WAITING_FOR)
            leaders = np.flatnonzero((shared >= enough) & (shared > self.lengths[rows[:number]]))
            if len(leaders):
                leader = int(rows[leaders[0]])
                stops[leader] = min(stops[leader], int(shared[leaders[0]]))
            else:
                table[number, : len(ids)] = ids
                stops[row] = len(ids)
        return stops

    def extend(self, pieces: Mapping[int, Sequence[int]]) -> Iterator[tuple[int, Tensor]]:
        """Add tokens to rows. Yields each row with the hidden states [tokens, D] of what was added, in any order."""
        for rows in self._passes(pieces):
            hidden = self.step(rows, [pieces[row] for row in rows])
            for row, states in zip(rows, hidden, strict=True):
                yield row, states[: len(pieces[row])]

    def step(self, rows: Sequence[int], pieces: Sequence[Sequence[int]]) -> Tensor:
        """One forward pass that adds a piece to each row. Returns [rows, longest piece, D]."""
        starts = self.lengths[list(rows)].tolist()
        self.cache.rows = rows
        hidden = self._forward(pieces, starts, self.cache)
        for row, start, piece in zip(rows, starts, pieces, strict=True):
            self.tokens[row, start : start + len(piece)] = piece
            self.lengths[row] += len(piece)
        return hidden

    def without_cache(self, texts: Mapping[int, Sequence[int]]) -> Iterator[tuple[int, Tensor]]:
        """Yields each key with the hidden states [tokens, D] of its whole text, in any order."""
        if self.prefix is not None:  # the prefix cannot be run again here, but all that follows it can
            start = len(self.prefix.ids)
            for key, ids in texts.items():
                yield key, continue_prefix(self.model, self.prefix, ids[start:])
            return
        for keys in self._passes(texts):
            hidden = self._forward([texts[key] for key in keys], [0] * len(keys), None)
            for key, states in zip(keys, hidden, strict=True):
                yield key, states[: len(texts[key])]

    def _passes(self, pieces: Mapping[int, Sequence[int]]) -> Iterator[list[int]]:
        """Pieces of similar length run together, so that little is spent on padding."""
        keys = sorted(pieces, key=lambda key: len(pieces[key]), reverse=True)
        while keys:
            longest = len(pieces[keys[0]])
            most = max(1, self.limits.pass_tokens // longest)
            similar = [key for key in keys[:most] if len(pieces[key]) >= 0.8 * longest - 4]
            yield sorted(similar)
            keys = keys[len(similar) :]

    def _forward(self, pieces: Sequence[Sequence[int]], starts: Sequence[int], cache: Cache | None) -> Tensor:
        batch = Batch.of_documents(pieces)
        positions = (batch.positions + torch.tensor(starts)[:, None]).where(batch.real, 0)
        batch = replace(batch, positions=positions, loops=self.loops)
        return self.model(batch.to(self.device), cache).hidden


@torch.no_grad()
def continue_prefix(model: Model, prefix: Prefix, ids: Sequence[int]) -> Tensor:
    """The hidden states [len(ids), D] of tokens that follow the prefix, which stays as it is."""
    start = len(prefix.ids)
    cache = Cache()
    cache.resize(1, start + len(ids))
    cache.copy_row(0, prefix.cache, 0, start)
    device = next(model.parameters()).device
    return model(Batch.of_documents([ids], start).to(device), cache).hidden[0]


def _common_lengths(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """For each row of the table, how many first tokens it has in common with `ids`."""
    width = min(table.shape[1], len(ids))
    differs = np.ones((len(table), width + 1), bool)  # the last column stands for the end
    differs[:, :width] = table[:, :width] != ids[:width]
    return differs.argmax(1)
