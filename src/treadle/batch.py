"""The one shape in which data reaches a model. B rows, T slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

PADDING = -1
"""The document id of a slot that holds no token."""

_PER_SLOT = ("tokens", "targets", "weights", "documents", "positions")


@dataclass(frozen=True, kw_only=True)
class Batch:
    tokens: Tensor
    """[B, T] ids."""
    targets: Tensor
    """[B, T] what each slot should predict. Already aligned: nothing downstream shifts it."""
    weights: Tensor
    """[B, T] float32 weight of each target in the loss; 0 where there is none."""
    documents: Tensor
    """[B, T] attention stays within a run of equal ids. PADDING comes at a row's end."""
    positions: Tensor
    """[B, T]"""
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
        return Batch(
            tokens=tokens,
            targets=tokens.roll(-1, 1),
            weights=(slots < lengths - 1).float(),
            documents=torch.where(slots < lengths, 0, PADDING),
            positions=torch.where(slots < lengths, start + slots, 0),
        )

    @staticmethod
    def stack(batches: Sequence[Batch]) -> Batch:
        """The rows of several batches of one width, without prefixes."""
        joined: dict[str, Any] = {name: torch.cat([getattr(b, name) for b in batches]) for name in _PER_SLOT}
        return replace(batches[0], **joined)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Any) -> Batch:
        picked = self._map(lambda values: values[rows])
        return picked if self.prefix_rows is None else replace(picked, prefix_rows=self.prefix_rows[rows])

    @property
    def real(self) -> Tensor:
        """[B, T] True where a slot holds a token."""
        return self.documents != PADDING

    def real_tokens(self) -> int:
        """Padding is left out, and a shared context counts once."""
        return int(self.real.sum()) + (self.prefix.real_tokens() if self.prefix is not None else 0)

    def to(self, device: torch.device) -> Batch:
        if device == self.tokens.device:
            return self
        return self._map_all(lambda values: values.to(device, non_blocking=True))

    def pinned(self) -> Batch:
        return self._map_all(Tensor.pin_memory)

    def blank(self) -> Batch:
        """The same shape, counting for nothing: what a rank runs when it has no rows but must join in."""
        return replace(self, weights=torch.zeros_like(self.weights), documents=torch.full_like(self.documents, PADDING))

    def trimmed(self) -> Batch:
        """Without the last slots, where every row has only padding."""
        width = max(1, int(self.real.sum(1).max()))
        return self if width == self.tokens.shape[1] else self.slots(0, width)

    def split_documents(self, max_tokens: int) -> list[Batch]:
        """One row as pieces of whole documents. They are of like size, and short of `max_tokens` where they can be."""
        length = max(1, int(self.real.sum()))
        ends = self.documents[0, :length].unique_consecutive(return_counts=True)[1].cumsum(0)
        pieces = -(-length // max_tokens)
        even = torch.arange(1, pieces + 1) * length / pieces
        cuts = ends[(ends - even[:, None]).abs().argmin(1)].unique().tolist()
        return [self.slots(start, stop) for start, stop in zip([0, *cuts], cuts, strict=False)]

    def slots(self, start: int, stop: int) -> Batch:
        """Slots [start, stop) of each row."""
        return self._map(lambda values: values[:, start:stop])

    def _map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        return replace(self, **{name: change(getattr(self, name)) for name in _PER_SLOT})  # type: ignore[arg-type]

    def _map_all(self, change: Callable[[Tensor], Tensor]) -> Batch:
        if self.prefix is None or self.prefix_rows is None:
            return self._map(change)
        return replace(self._map(change), prefix=self.prefix._map_all(change), prefix_rows=change(self.prefix_rows))
