"""Taking a packed batch apart into its documents."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from treadle.batch import Batch


class PackedDocument(NamedTuple):
    row: int
    slots: slice
    alone: Batch
    """The document as a batch of one row, which knows nothing of the others."""


def documents(batch: Batch) -> Iterator[PackedDocument]:
    for row in range(len(batch)):
        _, lengths = batch.documents[row, batch.real[row]].unique_consecutive(return_counts=True)
        start = 0
        for length in lengths.tolist():
            stop = start + length
            alone = batch[row : row + 1].slots(start, stop)
            alone = replace(alone, documents=torch.zeros_like(alone.documents))
            if batch.prefix is None:  # after a shared prefix, positions go on from its end
                alone = replace(alone, positions=torch.arange(length, device=batch.documents.device)[None])
            yield PackedDocument(row, slice(start, stop), alone)
            start = stop


def longest_document(batch: Batch, most_tokens: int) -> Batch:
    longest = max(documents(batch), key=lambda document: document.alone.tokens.shape[1])
    return longest.alone.slots(0, most_tokens)
