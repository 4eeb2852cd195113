"""Cutting a batch up."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.batch import Batch
from treadle.data.repacking import repacked

from support.ops import packed


@given(lengths=st.lists(st.integers(1, 30), min_size=1, max_size=12), limit=st.integers(1, 100))
def test_a_row_splits_between_its_documents_and_loses_only_padding(lengths, limit):
    documents = packed([lengths, [sum(lengths) + 5]])[:1]
    slots = torch.arange(documents.shape[1])[None]
    row = Batch(tokens=slots, targets=slots, weights=slots.float(), documents=documents, positions=slots)
    pieces = row.split_documents(limit)
    assert torch.cat([piece.tokens[0] for piece in pieces]).tolist() == list(range(sum(lengths)))
    assert sum(len(piece.documents.unique()) for piece in pieces) == len(lengths)


def grouped_rows(rows):
    """Each row is a list of groups, and each group a list of its documents' lengths. A token is its own extra."""
    batches = []
    first_token = 0
    for groups in rows:
        documents = packed([[length for group in groups for length in group]])
        slots = first_token + torch.arange(documents.shape[1])[None]
        first_token += documents.shape[1]
        numbers = torch.arange(len(groups)).repeat_interleave(torch.tensor([sum(group) for group in groups]))[None]
        fields = {"tokens": slots, "targets": slots, "weights": slots.float(), "positions": slots}
        batches.append(Batch(**fields, documents=documents, groups=numbers, extras={"token": slots}))
    return Batch.stack(batches)


def contents(batches):
    """The tokens of each document of each group."""
    found = []
    for batch in batches:
        assert torch.equal(batch.extras["token"], batch.tokens)
        for tokens, documents, groups, real in zip(
            batch.tokens, batch.documents, batch.groups, batch.real, strict=True
        ):
            for group in groups[real].unique():
                own = real & (groups == group)
                found.append([tokens[real & (documents == number)].tolist() for number in documents[own].unique()])
    return sorted(found)


GROUPS = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=4)


@given(rows=st.lists(GROUPS, min_size=1, max_size=4), limit=st.integers(1, 60))
def test_groups_and_extras_survive_packing_anew_and_cutting(rows, limit):
    batch = grouped_rows(rows)
    anew = repacked([batch, batch.blank()], 27)
    pieces = [piece for row in range(len(anew)) for piece in anew[row : row + 1].split_documents(limit)]
    assert anew.tokens.shape[1] == 27
    assert contents(pieces) == contents([batch])
