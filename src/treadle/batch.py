"""The one shape in which data reaches a model. B rows, T slots: a slot is a place for one token."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PADDING = -1
"""The document id of a slot that holds no token."""

_PER_SLOT = ("tokens", "targets", "weights", "documents", "positions")


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows of tokens with their targets.

    `weights` are loss weights, the field's loss mask: they say how much each target counts. They have nothing to do
    with a model's weights or with the shares of a mixture.
    """

    tokens: Tensor
    """[B, T] ids."""
    targets: Tensor
    """[B, T] what each slot should predict. Already aligned: nothing downstream shifts it."""
    weights: Tensor
    """[B, T] float32 weight of each target in the loss; 0 where there is none."""
    documents: Tensor
    """[B, T] attention stays within a run of equal ids. PADDING comes at a row's end."""
    positions: Tensor
    """[B, T] position ids, as the model's position encoding reads them."""
    groups: Tensor | None = None
    """[B, T] no cut separates the documents in a run of equal ids, such as a pair's two replies."""
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """Further [B, T] tensors for the objective, such as advantages. They follow their slots through every cut."""
    loops: int | None = None
    """Passes through a looped model's middle; None takes the model's own."""
    window: int | None = None
    """An attention window that changes during training."""
    begin_alike: bool = False
    """A hint that the documents may begin with the same tokens, which a model can then compute once."""
    prefix: Batch | None = None
    """Contexts that the rows continue, one a row of `prefix`."""
    prefix_rows: Tensor | None = None
    """[B] the row of `prefix` that each row continues."""

    @staticmethod
    def of_documents(documents: Sequence[Sequence[int]], start: int = 0) -> Batch:
        """A row for each document, padded on the right, each token predicting the next."""
        tokens = torch.zeros(len(documents), max(map(len, documents)), dtype=torch.long)
        for row, ids in zip(tokens, documents, strict=True):
            row[: len(ids)] = torch.as_tensor(ids)
        slots = torch.arange(tokens.shape[1])
        lengths = torch.tensor([len(ids) for ids in documents])[:, None]
        real = slots < lengths
        return Batch(
            tokens=tokens,
            targets=tokens.roll(-1, 1),
            weights=(slots < lengths - 1).float(),
            documents=torch.where(real, 0, PADDING),
            positions=torch.where(real, start + slots, 0),
        )

    @staticmethod
    def stack(batches: Sequence[Batch]) -> Batch:
        """The rows of several batches without prefixes, padded to the widest."""
        width = max(batch.tokens.shape[1] for batch in batches)
        return Batch.joined([batch.padded(len(batch), width) for batch in batches], dim=0)

    @staticmethod
    def joined(batches: Sequence[Batch], dim: int) -> Batch:
        first = batches[0]
        tensors: dict[str, Any] = {}
        for name in first._per_slot():
            tensors[name] = torch.cat([getattr(batch, name) for batch in batches], dim)
        extras = {name: torch.cat([batch.extras[name] for batch in batches], dim) for name in first.extras}
        return replace(first, extras=extras, **tensors)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Any) -> Batch:
        picked = self._map(lambda values: values[rows])
        if self.prefix_rows is None:
            return picked
        return replace(picked, prefix_rows=self.prefix_rows[rows])

    @property
    def real(self) -> Tensor:
        """[B, T] True where a slot holds a token."""
        return self.documents != PADDING

    def real_tokens(self) -> int:
        """Padding is left out, and a shared context counts once."""
        count = int(self.real.sum())
        if self.prefix is not None:
            count += self.prefix.real_tokens()
        return count

    def to(self, device: torch.device) -> Batch:
        if device == self.tokens.device:
            return self
        return self._map_all(lambda values: _moved(values, device))

    def pinned(self) -> Batch:
        return self._map_all(Tensor.pin_memory)

    def blank(self) -> Batch:
        """The same shape, counting for nothing: what a rank runs when it has no rows but must join in."""
        return replace(self, weights=torch.zeros_like(self.weights), documents=torch.full_like(self.documents, PADDING))

    def filled_up(self, rows: int) -> Batch:
        """With blank rows after its own, so that it has this many."""
        if len(self) >= rows:
            return self
        numbers = torch.arange(rows)
        filled = self[numbers.clamp(max=len(self) - 1)]
        is_blank = (numbers >= len(self))[:, None]
        weights = filled.weights.masked_fill(is_blank, 0)
        return replace(filled, weights=weights, documents=filled.documents.masked_fill(is_blank, PADDING))

    def padded(self, rows: int, width: int) -> Batch:
        """With padding after its rows and below them, so that it has this shape."""
        margins = (0, width - self.tokens.shape[1], 0, rows - len(self))
        assert min(margins) >= 0, "a row is longer than --seq-len"
        if not any(margins):
            return self
        with_zeros = self._map(lambda values: F.pad(values, margins))
        return replace(with_zeros, documents=F.pad(self.documents, margins, value=PADDING))

    def trimmed(self) -> Batch:
        """Without the last slots, where every row has only padding."""
        width = max(1, int(self.real.sum(1).max()))
        return self if width == self.tokens.shape[1] else self.slots(0, width)

    def group_ends(self) -> Tensor:
        """The slots before which a batch of one row may be cut: the ends of its groups, or else of its documents."""
        ids = self.documents if self.groups is None else self.groups
        _, lengths = ids[0, self.real[0]].unique_consecutive(return_counts=True)
        return lengths.cumsum(0)

    def split_documents(self, max_tokens: int) -> list[Batch]:
        """A batch of one row, cut between documents into pieces of similar size: about `max_tokens` at most."""
        document_ends = self.group_ends()
        if len(document_ends) == 0:
            return [self.trimmed()]
        length = int(document_ends[-1])
        pieces = math.ceil(length / max_tokens)
        # Cut evenly, then move each cut to the nearest end of a document.
        even_cuts = torch.arange(1, pieces + 1) * length / pieces
        nearest = (document_ends - even_cuts[:, None]).abs().argmin(1)
        cuts = document_ends[nearest].unique().tolist()
        return [self.slots(start, stop) for start, stop in pairwise([0, *cuts])]

    def slots(self, start: int, stop: int) -> Batch:
        """Slots [start, stop) of each row."""
        return self._map(lambda values: values[:, start:stop])

    def _per_slot(self) -> tuple[str, ...]:
        return _PER_SLOT if self.groups is None else (*_PER_SLOT, "groups")

    def _map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """Change each [B, T] tensor."""
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in self._per_slot()}
        extras = {name: change(values) for name, values in self.extras.items()}
        return replace(self, extras=extras, **changed)

    def _map_all(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """Change every tensor, those of the prefix too."""
        if self.prefix is None or self.prefix_rows is None:
            return self._map(change)
        return replace(self._map(change), prefix=self.prefix._map_all(change), prefix_rows=change(self.prefix_rows))


def host_copy(values: Tensor) -> Tensor | None:
    """A batch's tensor as the host has it, to be read without waiting for the device. None if the host has none."""
    if values.is_cpu:
        return values
    changed_in_place = not values.is_inference() and values._version > 0
    return None if changed_in_place else getattr(values, "_host_copy", None)


def _moved(values: Tensor, device: torch.device) -> Tensor:
    # Only pinned memory is kept alive until the copy is done. From other memory, MPS would read freed values.
    moved = values.to(device, non_blocking=values.is_pinned())
    if values.is_cpu and not moved.is_cpu:
        vars(moved)["_host_copy"] = values
    return moved
