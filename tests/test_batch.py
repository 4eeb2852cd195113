"""Cutting a batch up."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.batch import Batch

from support.ops import packed


@given(lengths=st.lists(st.integers(1, 30), min_size=1, max_size=12), limit=st.integers(1, 100))
def test_a_row_splits_between_its_documents_and_loses_only_padding(lengths, limit):
    documents = packed([lengths, [sum(lengths) + 5]])[:1]
    slots = torch.arange(documents.shape[1])[None]
    row = Batch(tokens=slots, targets=slots, weights=slots.float(), documents=documents, positions=slots)
    pieces = row.split_documents(limit)
    assert torch.cat([piece.tokens[0] for piece in pieces]).tolist() == list(range(sum(lengths)))
    assert sum(len(piece.documents.unique()) for piece in pieces) == len(lengths)
