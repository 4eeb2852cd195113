"""The arithmetic of layouts: refusals, microbatches, and what the pipeline schedules cost."""

import itertools
import shlex
from unittest import mock

import pytest

from treadle.parallel.grid import Grid
from treadle.parallel.memory import state_bytes
from treadle.parallel.refusals import make_grid
from treadle.settings.layout import LayoutSettings

from support import job, refused, story
from support.schedules import order


def simulate(orders):
    """With free sends: the units until all is done, each rank's busy units, and the most activations held."""
    last = max(stage for row in orders for _, stage, _ in row)
    ended, clocks, queues = {}, [0] * len(orders), [list(row) for row in orders]
    while any(queues):
        waiting = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue:
                kinds, stage, number = queue[0]
                needs = [("f", stage - 1, number)] * (stage > 0) if kinds == "f" else []
                needs += [("i", stage + 1, number)] * (stage < last and "i" in kinds)
                if not all(need in ended for need in needs):
                    break
                clocks[rank] = max([clocks[rank], *(ended[need] for need in needs)]) + len(kinds)
                ended[kinds[0], stage, number] = clocks[rank]
                queue.pop(0)
        assert sum(map(len, queues)) < waiting, "deadlock"
    held = [max(itertools.accumulate(("f" in kinds) - ("w" in kinds) for kinds, _, _ in row)) for row in orders]
    return max(clocks), {sum(len(kinds) for kinds, _, _ in row) for row in orders}, max(held)


@pytest.mark.parametrize(
    ("schedule", "units", "busy", "held"),
    [("1f1b", 117, 96, 8), ("zero-bubble", 103, 96, 8), ("dualpipe-v", 199, 192, 17)],
)
def test_what_a_schedule_costs_on_8_ranks_with_32_microbatches(schedule, units, busy, held):
    assert simulate(order(schedule, 8, 32)) == (units, {busy}, held)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble", "dualpipe-v"])
@pytest.mark.parametrize(("ranks", "count"), [(2, 4), (3, 12), (4, 8), (8, 32)])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_idle_share_is_that_of_the_order(schedule, ranks, count, recompute):
    orders = order(schedule, ranks, count)
    if recompute:  # weight gradients are then taken with the input's
        orders = [[("iw" if "i" in kinds else kinds, *rest) for kinds, *rest in row if kinds != "w"] for row in orders]
    units, (busy,), _ = simulate(orders)
    grid = Grid(LayoutSettings(pipeline=ranks, schedule=schedule), ranks, None)
    assert grid.idle_share(count, recompute) == pytest.approx(1 - busy / units)


def test_the_zero_bubble_order():
    words = [f"{kinds}{number}" for kinds, _, number in order("zero-bubble", 2, 4)[1]]
    assert " ".join(words) == "f0 i0 f1 i1 w0 f2 i2 w1 f3 i3 w2 w3"


def test_every_count_of_microbatches_is_one_that_the_schedule_takes():
    model = job("dense-tiny").model
    for schedule, ranks, rows in itertools.product(("zero-bubble", "dualpipe-v"), (2, 3), range(1, 26)):
        count, each = Grid(LayoutSettings(pipeline=ranks, schedule=schedule), ranks, model).microbatches(rows, 4)
        assert count * each >= rows and each <= 4
        simulate(order(schedule, ranks, count))


def test_even_stages_put_the_longer_first():
    made = job("dense-tiny", model={"num_hidden_layers": 26}, layout={"pipeline": 8}, ranks=8)
    assert make_grid(made.settings, made.model).layers == (4, 4, 3, 3, 3, 3, 3, 3)


def test_ranks_take_whole_groups_of_consecutive_rows():
    made = job("moe-laptop", model={"qb_group_rows": 2}, batch_rows=10, ranks=3)
    assert [make_grid(made.settings, made.model).rows(10, rank) for rank in range(3)] == [(0, 4), (4, 8), (8, 10)]


def test_the_memory_check_knows_of_shards():
    big = {"model": {"hidden_size": 1024, "num_hidden_layers": 32, "num_attention_heads": 8}}
    whole, sharded = job("dense-tiny", **big), job("dense-tiny", **big, layout={"shard": 8}, ranks=8)
    assert state_bytes(whole.model, whole.settings) == 16 * whole.model.parameter_count()
    block = sum(p.numel() for p in whole.model.blocks()[0].parameters())
    expected = 2 * whole.model.parameter_count() + 2 * 8 * block  # an eighth, and two gathered blocks with gradients
    assert state_bytes(sharded.model, sharded.settings) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "cause", "nearest"),
    [
        ("--layout.shard 2", "takes 2 ranks", "--ranks 2 --layout.shard 2"),
        ("--ranks 4 --layout.shard 3", "takes 3 ranks", "--ranks 4 --layout.shard 4"),
        ("--ranks 6 --layout.expert 3", "does not divide the model's 16 experts", "--ranks 6 --layout.expert 2"),
        ("--ranks 8 --layout.pipeline 8", "8 stages, and the model only 4", "--ranks 8 --layout.pipeline 4"),
        ("--ranks 4 --layout.pipeline 4 --layout.schedule dualpipe-v", "8 stages", "--ranks 4 --layout.pipeline 4"),
        ("--ranks 2 --layout.pipeline 2 --layout.layers 1 2", "add up to 4", "--ranks 2 --layout.pipeline 2"),
        ("--ranks 4 --layout.pipeline 2 --batch-rows 7", "7 sequences cannot be cut", "--ranks 2 --layout.pipeline 2"),
        ("--ranks 2 --layout.pipeline 2 --model.qb-group-rows 16", "balancing group", "--ranks 1"),
        ("--ranks 2 --layout.pipeline 2 --micro-rows 16", "(--micro-rows)", "--ranks 2"),
        ("--ranks 2 --model.qb-group-rows 16", "qb_group_rows", "--ranks 1"),
    ],
)
def test_a_layout_is_refused_before_any_process_starts_with_others_that_work(flags, cause, nearest, tmp_path):
    (tmp_path / "story.txt").write_text(story())
    words = ["moe-laptop", "--data", tmp_path / "story.txt", "--tokenizer", "bytes", "--out", tmp_path / "run"]
    with mock.patch("treadle.parallel.launch.launch", side_effect=AssertionError):
        problem, *offers = refused("train", *words, *shlex.split(flags)).rstrip().split("\n  ")
    assert cause in problem and nearest in offers and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ranks 2 --layout.expert 2", "(Decoder) has no routed experts"),
        ("--ranks 2 --layout.shard 2 --optim.offload", "--optim.offload works only"),
        ("--layout.transport ring", "no effect without --layout.expert"),
        ("--ranks 2 --layout.pipeline 2 --layout.schedule zero-bubble --compile True", "Leave out --compile"),
        ("--steps 2 --warmup 2", "leaves none of 2 steps"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, cause):
    assert cause in refused("bench", "dense-tiny", *shlex.split(flags))
