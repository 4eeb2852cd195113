"""The order in which a pipeline schedule runs its tasks."""

from types import SimpleNamespace

from treadle.parallel.grid import Grid
from treadle.parallel.pipeline import make_schedule
from treadle.settings.layout import LayoutSettings

KINDS = {"F": "f", "I": "i", "W": "w", "B": "iw"}


def order(schedule, ranks, microbatches):
    """Each rank's (kinds, stage, microbatch), from the schedule that a run would make."""
    if schedule == "1f1b":  # it runs from code, not from a table; tests/parallel/test_layouts.py watches it do this
        return [one_f_one_b(rank, ranks, microbatches) for rank in range(ranks)]
    grid = Grid(LayoutSettings(pipeline=ranks, schedule=schedule), ranks, None)
    about = {"num_stages": grid.layout.stages, "group_size": ranks, "group_rank": 0, "submod": None}
    made = make_schedule(schedule, [SimpleNamespace(stage_index=n, **about) for n in grid.stages(0)], microbatches)
    tasks = made.pipeline_order_with_comms
    singles = [[one for task in tasks[rank] for one in task.sub_actions or [task]] for rank in range(ranks)]
    named = [[(t.computation_type.value, t.stage_index, t.microbatch_index) for t in row] for row in singles]
    return [[(KINDS[kind], stage, number) for kind, stage, number in row if kind in KINDS] for row in named]


def one_f_one_b(rank, ranks, count):
    ahead = ranks - rank
    tasks = [("f", rank, number) for number in range(ahead)]
    for number in range(count):
        tasks.append(("iw", rank, number))
        if number + ahead < count:
            tasks.append(("f", rank, number + ahead))
    return tasks
