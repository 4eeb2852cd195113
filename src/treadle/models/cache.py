"""The KV cache: what a decoder remembers of earlier tokens. R rows, S slots; B rows and T tokens in one pass.

Each sequence has a row, and its token at position p lies in slot p. So a batch's positions say where it continues,
rows of unequal length run together, and a prefix can be copied from one row to another.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch


class Cache:
    def __init__(self) -> None:
        self.state: dict[Hashable, Tensor] = {}
        """Each [R, S, ...], such as one layer's keys."""
        self.recurrent: dict[int, Mapping[Hashable, Any]] = {}
        """By row, what sums up all its tokens and cannot be cut back to fewer. It is replaced, never changed."""
        self.shape = (0, 0)
        """R and S."""
        self.rows: Sequence[int] | None = None
        """The rows that the next batch continues. The caller sets them; by default they are the first B."""
        self.most_rows: int | None = None
        """Set by a model that cannot run more rows than this together."""
        self.length = 0
        """Of the longest sequence in the current pass, with its new tokens."""

    # What a model calls.

    def begin(self, batch: Batch, rows: Sequence[int] | None = None) -> list[int] | None:
        """Call this once in a forward pass. Returns how many tokens each row holds already, or None if all are new."""
        rows = list(rows or self.rows or range(len(batch)))
        device = batch.tokens.device
        self._starts = batch.positions[:, 0]
        self._new = batch.real.nonzero(as_tuple=True)  # the row and the column of each token; padding is not stored
        self._new_slots = batch.positions[self._new]
        self._row_index = torch.tensor(rows, device=device)
        self._new_rows = self._row_index[self._new[0]]
        is_range = rows == list(range(rows[0], rows[0] + len(rows)))
        self._selection = slice(rows[0], rows[-1] + 1) if is_range else self._row_index  # a slice copies nothing
        self.length = int(self._new_slots.max()) + 1

        row_count, slots = self.shape
        if self.length > slots:
            slots = max(self.length, 2 * slots)  # doubling keeps the copying linear
        self.resize(max(row_count, max(rows) + 1), slots)
        starts = self._starts.tolist()
        return starts if any(starts) else None

    def write(self, key: Hashable, new: Tensor) -> None:
        """Store new [B, T, ...] under `key`."""
        if key not in self.state:
            # Zeros, because attention multiplies a hidden value by 0, and that would not clear a NaN.
            self.state[key] = new.new_zeros(*self.shape, *new.shape[2:])
        self.state[key][self._new_rows, self._new_slots] = new[self._new]

    def extend(self, key: Hashable, new: Tensor) -> Tensor:
        """Store new [B, T, ...], and return the rows [B, length, ...]. Slots after a row's end mean nothing."""
        self.write(key, new)
        return self.state[key][self._selection, : self.length]

    def previous(self, key: Hashable, new: Tensor) -> Tensor:
        """Store new [B, T, ...], and return what the token before each one has there: zeros before the first."""
        self.write(key, new)
        last = self.state[key][self._row_index, self._starts - 1]
        last[self._starts == 0] = 0
        return torch.cat([last[:, None], new[:, :-1]], 1)

    def left_padded(self, key: Hashable, width: int) -> Tensor:
        """[B, width, ...] what the rows held before this pass, moved so that all end in the last column."""
        slots = self._starts[:, None] + torch.arange(-width, 0, device=self._starts.device)
        return self.state[key][self._row_index[:, None], slots.clamp(min=0)]

    # What a generator calls.

    def resize(self, rows: int, slots: int) -> None:
        """Whatever fits in the new shape is kept."""
        if (rows, slots) == self.shape:
            return
        kept = slice(min(rows, self.shape[0])), slice(min(slots, self.shape[1]))
        for key, old in self.state.items():
            self.state[key] = old.new_zeros(rows, slots, *old.shape[2:])
            self.state[key][kept] = old[kept]
        self.recurrent = {row: state for row, state in self.recurrent.items() if row < rows}
        self.shape = (rows, slots)

    def copy_row(self, row: int, source: Cache, source_row: int, length: int) -> None:
        """Give `row` the first tokens of another row. With a recurrent state, `length` must be all of them."""
        for key, stored in source.state.items():
            if key not in self.state:
                self.state[key] = stored.new_zeros(*self.shape, *stored.shape[2:])
            self.state[key][row, :length] = stored[source_row, :length]
        if source_row in source.recurrent:
            self.recurrent[row] = source.recurrent[source_row]

    def renamed(self, modules: Mapping[Any, Any]) -> Cache:
        """The same tensors for a copy of the model. A layer's keys begin with its module, which `modules` maps."""
        other = Cache()
        other.shape = self.shape
        other.recurrent = dict(self.recurrent)
        for key, stored in self.state.items():
            assert isinstance(key, tuple)
            other.state[(modules.get(key[0], key[0]), *key[1:])] = stored
        return other

    def bytes_per_slot(self) -> int:
        return sum(stored[0, 0].nbytes for stored in self.state.values())

    def bytes_per_row(self) -> int:
        """Beside its slots."""
        state = next(iter(self.recurrent.values()), {})
        return sum(value.nbytes for value in state.values() if isinstance(value, Tensor))
