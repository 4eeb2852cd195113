"""Inputs for the operators' tests."""

import torch

from treadle.batch import PADDING


def draw(*shapes, dtype=torch.float64):
    """A random tensor of each shape, the same at every call."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def packed(rows):
    """Document ids for rows given as lists of lengths."""
    documents = torch.full((len(rows), max(map(sum, rows))), PADDING)
    for ids, lengths in zip(documents, rows, strict=True):
        ids[: sum(lengths)] = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return documents
