"""The computed order of a large corpus: that it is a permutation, that it shuffles, and what it leaves as it was."""

import tracemalloc

import numpy as np
import pytest

from treadle.data import history
from treadle.data.history import StoredRows
from treadle.data.permutation import MOST_STORED, KeyedPermutation, permutation
from treadle.data.stream import Stretch
from treadle.recipes.shared.ordering import LEGS, Ordering, Past
from treadle.seeds import derive, numpy_generator
from treadle.settings.fork import Fork
from treadle.settings.migration import upgrade
from treadle.settings.run import Settings
from treadle.settings.values import changed

MIXED = {"mixture.weights": {"a": 1.0}, "mixture.shuffle_rows": 1, "mixture.shuffle_window": 64}


@pytest.mark.parametrize("count", [1, 2, 3, 5, 17, 97, 2**16 + 1, 257**2 - 1, 257**2, 257**2 + 1, 100_003, 2**18 + 1])
def test_every_row_comes_once(count):
    order = KeyedPermutation(count, np.random.default_rng(count))(np.arange(count))
    assert np.array_equal(np.sort(order), np.arange(count))


@pytest.mark.parametrize("count", [2**32 + 1, 10**15 + 37, 2**63 - 1])
def test_rows_stay_distinct_and_in_range_past_32_bits(count):
    places = np.concatenate([np.arange(5000), count - 1 - np.arange(5000)])
    rows = permutation(count, 0)(places)
    assert len(set(rows.tolist())) == len(places)
    assert 0 <= rows.min() < 0.01 * count and 0.99 * count < rows.max() < count


def unevenness(first, second, count):
    """Chi-squared of two lists of rows in a grid of 32 by 32, in standard deviations from that of chance."""
    cells = np.bincount(first * 32 // count * 32 + second * 32 // count, minlength=1024)
    return abs(((cells - cells.mean()) ** 2).sum() / cells.mean() - 1023) / np.sqrt(2 * 1023)


@pytest.mark.parametrize("count", [MOST_STORED + 1, 10**12 + 39])
def test_a_row_tells_nothing_of_its_place_its_neighbours_or_the_next_epoch(count):
    order, next_epoch = (permutation(count, 0, "epoch", epoch) for epoch in (0, 1))
    places = np.arange(30_000)
    rows = order(places)
    for distance in (1, 2, order.width, order.height):  # the last two are neighbours in the network's grid
        assert unevenness(rows, order(places + distance), count) < 4
    assert unevenness(rows, next_epoch(places), count) < 4
    spread = np.arange(2**15) * count // 2**15
    assert unevenness(spread, order(spread), count) < 4
    assert unevenness(rows % 32, places % 32, 32) < 4
    assert unevenness(rows, (rows + 1) % count, count) > 100  # the measure does see an order


def test_the_computed_order_never_changes():
    assert permutation(10**9, 0, "epoch", 0)(np.arange(3)).tolist() == [423470637, 165318547, 349446687]


def run_of(stretches, legs=(), fork_step=0, **values):
    """A stream over rows that need no data, and the run's account of it."""
    settings = changed(Settings(data=("a",), seq_len=stretches[0].width, batch_rows=1024), values)
    fork = Fork(checkpoint="", content="", step=fork_step, legs=list(legs))
    ordering = Ordering(settings, by_epoch=False, shuffle=True, past=Past.of(fork))
    parts = {"a": StoredRows(stretches)}
    stream = ordering.mixed(parts, settings.mixture, 1000) if settings.mixture.weights else ordering.plain(parts)
    return stream, ordering.facts(parts, 1000)[LEGS]


def rows_of(stream, first_step, stop_step):
    return stream.order(np.arange(stream.first_row(first_step), stream.first_row(stop_step)))


def test_a_run_of_the_release_keeps_its_order():
    count = MOST_STORED + 5
    stretches = [Stretch("a", count)]
    old = {"order_version": upgrade({"recipe": "dense"}, 1)["order_version"]}
    then = numpy_generator(0, "epoch", 0).permutation(count)[:1024]
    assert np.array_equal(rows_of(run_of(stretches, **old)[0], 0, 1), then)
    assert not np.array_equal(rows_of(run_of(stretches)[0], 0, 1), then)
    runs_then = numpy_generator(derive(0, "component", "a"), "runs").permutation(count)[:1024]
    assert set(rows_of(run_of(stretches, **old, **MIXED)[0], 0, 1)) == set(runs_then)
    assert set(rows_of(run_of(stretches, **MIXED)[0], 0, 1)) != set(runs_then)


@pytest.mark.parametrize("values", [{}, MIXED])
def test_a_trillion_rows_and_their_branch_take_no_memory(values):
    stretches = [Stretch("a", 10**12)]
    tracemalloc.start()
    parent, legs = run_of(stretches, **values)
    branch, _ = run_of(stretches, legs, 500, batch_rows=512, **values)
    assert np.array_equal(rows_of(branch, 500, 504), rows_of(parent, 500, 502))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_a_branch_with_more_and_longer_rows_repeats_nothing_and_works_that_out_once(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))
    monkeypatch.setattr(history, "CHUNK_ROWS", 5000)
    parent, legs = run_of([Stretch("a", 90_000, width=2)])
    is_read = np.zeros(2 * 90_000, bool)
    is_read.reshape(-1, 2)[rows_of(parent, 0, 20)] = True
    untouched = np.flatnonzero(~is_read.reshape(-1, 3).any(1)).tolist() + list(range(60_000, 70_000))

    longer = [Stretch("a", 60_000, width=3), Stretch("b", 10_000, width=3)]
    rows = rows_of(run_of(longer, legs, 20)[0], 20, 90)
    assert sorted(rows[: len(untouched)]) == untouched
    assert not np.array_equal(rows_of(run_of(longer, legs, 21)[0], 21, 91), rows)
    monkeypatch.setattr(history, "_read_rows", None)
    assert np.array_equal(rows_of(run_of(longer, legs, 20)[0], 20, 90), rows)
