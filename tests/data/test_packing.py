"""Packing, against its plain definition, and the drawing of loop counts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.documents import Extents
from treadle.data.packing import Packed, first_fit_decreasing
from treadle.data.stream import Stream
from treadle.recipes.shared.loop_counts import LoopCounts


def test_the_worked_example():
    lengths = np.array([7, 5, 4, 3, 1])
    assert [lengths[row].tolist() for row in first_fit_decreasing(lengths, 10)] == [[7, 3], [5, 4, 1]]
    with pytest.raises(ValueError, match="does not fit"):
        first_fit_decreasing(lengths, 6)


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_equals_a_scan_of_every_row(lengths):
    rows = []
    for n in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        row = next((row for row in rows if sum(lengths[k] for k in row) + lengths[n] <= 20), None)
        rows.append([n]) if row is None else row.append(n)
    assert first_fit_decreasing(np.array(lengths, int), 20) == rows


def test_200_000_examples_are_each_packed_once():
    lengths = np.random.default_rng(0).integers(1, 12288, 200_000)
    rows = first_fit_decreasing(lengths, 16384)
    assert np.array_equal(np.sort(np.concatenate(rows)), np.arange(len(lengths)))
    assert lengths.sum() / 16384 <= len(rows) < 1.01 * lengths.sum() / 16384


def test_no_document_predicts_the_next():
    batch = Packed(Extents(np.arange(1, 6), np.array([0, 2]), np.array([2, 3])), 6, pad_id=9).take(np.arange(1))
    assert batch.tokens.tolist() == [[3, 4, 5, 1, 2, 9]]
    assert batch.weights.tolist() == [[1, 1, 0, 1, 0, 0]]


def test_loop_counts_have_their_frequencies_and_need_no_state():
    def stream(seed):
        return LoopCounts(Stream(), (1, 2, 3, 4), (1, 2, 1, 1), seed)

    draws = [stream(0).describe(step)["loops"] for step in range(10_000)]
    assert np.allclose(np.bincount(draws)[1:] / 10_000, [0.2, 0.4, 0.2, 0.2], atol=0.02)
    assert [stream(0).loops(step) for step in range(49, -1, -1)] == draws[49::-1]
    assert [stream(1).loops(step) for step in range(50)] != draws[:50]
