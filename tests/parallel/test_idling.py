import pytest

from treadle.parallel.grid import Grid
from treadle.parallel.idling import idling_advice

from support import job


@pytest.mark.parametrize(
    ("rows", "ranks", "pipeline", "advised"),
    [(1, 1, 1, None), (2, 8, 1, 8), (9, 8, 1, 16), (15, 8, 1, None), (4, 8, 2, None)],
)
def test_a_batch_that_leaves_ranks_idle_gets_advice(rows, ranks, pipeline, advised):
    built = job("dense-tiny", batch_rows=rows, steps=2, layout={"pipeline": pipeline})
    advice = idling_advice(built, Grid(built.settings.layout, ranks, built.model))
    if advised is None:
        assert advice is None
    else:
        assert f"--batch-rows {advised}," in advice
