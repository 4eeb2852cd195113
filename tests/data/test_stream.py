"""Where a step begins when each epoch's last step is short."""

import itertools

import pytest

from treadle.data.stream import BatchSizes, ByEpoch, Rows


class Counted(Rows):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count


@pytest.mark.parametrize(("rows", "schedule"), [(10, ()), (12, ()), (3, ()), (23, ((2, 7), (9, 30), (11, 1)))])
@pytest.mark.parametrize(("first_step", "place"), [(0, 0), (5, 17)])
def test_the_place_is_that_of_taking_one_step_after_another(rows, schedule, first_step, place):
    sizes = BatchSizes(4, schedule)
    stream = ByEpoch(Counted(rows), sizes, None)
    stream.begin_at(first_step, place)
    for step in itertools.count(first_step):
        assert stream.first_row(step) == place
        if place == 9 * rows:
            break
        place += min(sizes.size(step), rows - place % rows)
    assert stream._steps_in(9) == step


def test_a_million_epochs_are_counted_at_once():
    assert ByEpoch(Counted(10**6 + 1), BatchSizes(10), None).steps_for(10**6) == 10**6 * (10**5 + 1)
