"""Every layout against golden values and against one process. Each launch loops over many layouts."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from treadle import collectives
from treadle.batch import Batch
from treadle.data.stream import Rows
from treadle.job import Evaluation
from treadle.models.parameters import specs
from treadle.models.placing import starting_values
from treadle.ops.twins import slow_twins
from treadle.optim import rules
from treadle.optim.optimizer import HIDDEN
from treadle.parallel import all_reduce, pipeline
from treadle.parallel.all_reduce import GradientAllReduce
from treadle.run.checkpoint_tensors import load_shards, read_shards
from treadle.run.checkpoints import Checkpoints
from treadle.step import Trainer, accumulate_gradients

from support import assert_identical, job, moe_case, schedules
from support.forking import Processes, join

pytestmark = pytest.mark.slow

CASE = moe_case.CASES[0]
SCHEDULES = ("1f1b", "zero-bubble", "dualpipe-v")
PIPELINES = [{"pipeline": 2, "schedule": schedule} for schedule in SCHEDULES]
GOLDEN = {
    2: {
        "shard": {"shard": 2},
        "all-to-all": {"expert": 2},
        "ring": {"expert": 2, "transport": "ring"},
        **dict(zip(SCHEDULES, PIPELINES, strict=True)),
    },
    4: {
        "shard x replicas": {"shard": 2},
        "expert x shard": {"expert": 2, "shard": 2},
        "expert x zero-bubble": {"expert": 2, **PIPELINES[1]},
        "ring x dualpipe-v": {"expert": 2, "transport": "ring", **PIPELINES[2], "layers": [1, 3, 1, 1]},
    },
}


class Ragged(Rows):
    """Rows of very unequal length, so that no two ranks have the same count of tokens."""

    def __init__(self, count, slots, vocabulary, seed):
        draw = torch.Generator().manual_seed(seed)
        lengths = [slots, *torch.randint(2, slots, (count - 1,), generator=draw).tolist()]
        self.batch = Batch.of_documents([torch.randint(vocabulary, (n,), generator=draw).tolist() for n in lengths])

    def __len__(self):
        return len(self.batch)

    def take(self, indices):
        return self.batch[torch.as_tensor(indices)]


def small_job(kind, rows=8, **changes):
    """With all that needs whole tensors switched on: Muon, clipping, an EMA, watching and evaluation."""
    shape = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    if kind == "dense":
        recipe, own = "dense-tiny", {"model.tie_word_embeddings": True, "model.head_bias": False, "optim.name": "muon"}
    else:  # 6 experts on 2 x 2 ranks leave uneven shards, and a rank of 1 leaves empty ones
        sizes = {"num_experts": 6, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
        recipe, own, shape = "moe-laptop", {"optim.lr": 0.02}, shape | sizes | {"gated_norm_rank": 1}
        shape["router_z_loss_weight"] = 0.01
    watch = {"every": 1, "targets": ["gradients", "updates"], "histograms": True}
    run = {"steps": 4, "seq_len": 12, "batch_rows": rows, "ema": 0.5, "watch": watch, "schedule.warmup_steps": 0}
    made = job(recipe, model=shape, optim={"clip": 0.05, "eps": 1e-4}, **run, **own, **changes)
    made.stream.rows = lambda step, start, stop: Ragged(rows, 12, 37, step).batch[start:stop]
    return replace(made, evaluations=[Evaluation({"held": Ragged(7, 12, 37, 99)})])


def figures_of(trainer, step):
    done = trainer.step(step)
    assert done.grad_norm > trainer.job.settings.optim.clip
    scores = {name: result["loss"] for name, result in trainer.evaluate(step + 1).items()}
    norms = {key: value for key, value in done.watched.items() if key.startswith("norm/")}
    sizes = {key: sum(value) for key, value in done.watched.items() if key.startswith("histogram/")}
    loads = {key: value for key, value in done.figures.items() if not isinstance(value, list)}
    return {"loss": done.loss, "grad_norm": done.grad_norm, "tokens": done.sums.tokens} | scores | norms | sizes | loads


def save(trainer, folder, step):
    Checkpoints(Path(folder)).save(step, trainer.state(), {}, Path.mkdir)


def stored(folder, step):
    return {name: read() for name, read in read_shards(Path(folder) / f"step-{step}").items()}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """One process's two steps, for the ranks to compare with."""
    folder = tmp_path_factory.mktemp("alone")
    for kind, rows in (("dense", 8), ("moe", 8), ("moe", 2)):
        trainer, figures = Trainer(small_job(kind, rows)), []
        for step in range(2):
            figures.append(figures_of(trainer, step))
            save(trainer, folder / f"{kind}-{rows}", step + 1)
        (folder / f"{kind}-{rows}.json").write_text(json.dumps(figures))
    return folder


def check_against_one_process(alone, name, kind, rows=8, **changes):
    """A step from the seed, and one from the other's checkpoint. Checkpoints, as read in one process, must agree."""
    theirs, ours = Path(alone) / f"{kind}-{rows}", Path(alone) / f"{collectives.ranks()}-{name}"
    trainer, figures = Trainer(small_job(kind, rows, **changes)), json.loads(Path(f"{theirs}.json").read_text())
    held = sum(collectives.local(p).numel() for p in trainer.optimizer.parameters.values())
    planned = replace(trainer.layout.grid, model=small_job(kind).model).share(collectives.rank()).held
    assert held == planned
    for step in range(2):
        assert figures_of(trainer, step) == pytest.approx(figures[step], rel=2e-5, abs=1e-7)
        save(trainer, ours, step + 1)
        if collectives.rank() == 0:
            torch.testing.assert_close(stored(ours, step + 1), stored(theirs, step + 1), rtol=1e-5, atol=2e-6)
        if step == 0:
            for tensor in trainer.state().values():
                collectives.local(tensor).fill_(torch.nan)
            load_shards(theirs / "step-1", trainer.state())


def check_golden(variant=None, **changes):
    """A pipeline needs more rows than the case has. Repeating them leaves loss, gradients and bias as they are."""
    layout = changes["layout"]
    stages = layout.get("pipeline", 1) * (2 if layout.get("schedule") == "dualpipe-v" else 1)
    times = max(1, stages * collectives.ranks() // layout.get("pipeline", 1) // 4)
    made = moe_case.make_job(CASE, variant, batch_rows=4 * times, **changes)
    rows = made.stream.rows
    made.stream.rows = lambda step, start, stop: Batch.stack([rows(step, 0, 4)] * times)[start:stop]
    trainer = Trainer(made)
    step = trainer.step

    def counted_once(number):
        done = step(number)
        statistics = {key: value / times for key, value in done.sums.statistics.items()}
        return replace(done, sums=replace(done.sums, statistics=statistics))

    trainer.step = counted_once
    moe_case.check_variant(trainer, CASE, variant) if variant else moe_case.check_three_steps(trainer, CASE)


def check_not_finite(layout):
    """A NaN in one rank's own gradient, after which no loss shows it."""
    trainer = Trainer(small_job("moe", layout=layout))
    before = {name: collectives.local(tensor).clone() for name, tensor in trainer.state().items()}

    def poisoned(*arguments):
        totals = accumulate_gradients(*arguments)
        stack = next(grad for grad in trainer.optimizer.gradients().values() if grad.ndim == 3)
        if collectives.rank() == collectives.ranks() - 1:
            collectives.local(stack)[0, 0, 0] = torch.nan
        return totals

    with mock.patch("treadle.step.accumulate_gradients", poisoned):
        assert not trainer.step(0).finite
    assert_identical({name: collectives.local(tensor) for name, tensor in trainer.state().items()}, before)


def check_keep_dispatch():
    trades = {}
    for recompute in ("none", "keep-dispatch", "all"):
        trainer = Trainer(small_job("moe", layout={"expert": 2}, recompute=recompute))
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            trainer.backward(0)
        trades[recompute] = spy.call_count
    assert 0 < trades["none"] == trades["keep-dispatch"] < trades["all"]


def check_one_owner(layout):
    made, counted = small_job("moe", layout=layout), []
    matrices = [p for name, p in made.model.named_parameters() if specs(made.model)[name].role in HIDDEN]
    expected, trainer = sum(p.shape[:-2].numel() for p in matrices), Trainer(made)
    with mock.patch.object(rules, "newton_schulz", lambda stack, **_: counted.append(len(stack)) or stack):
        trainer.step(0)
    each = collectives.gather(sum(counted))
    assert sum(each) == expected and min(each) > 0


def check_never_whole():
    """While the weights are drawn, a rank has its own part and one block at most."""
    made, present = small_job("dense", layout={"shard": 3}), []
    total, block = made.model.parameter_count(), sum(p.numel() for p in made.model.blocks()[0].parameters())

    def draw(*arguments):
        present.append(sum(collectives.local(p).numel() for p in made.model.parameters() if not p.is_meta))
        return starting_values(*arguments)

    with mock.patch("treadle.parallel.sharded.starting_values", draw):
        trainer = Trainer(made)
    assert (
        0 < max(present) <= sum(collectives.local(p).numel() for p in trainer.layout.tensors().values()) + block < total
    )


def check_sending_early(alone):
    """As on an accelerator, where no gradient is added directly."""
    add_up, early = GradientAllReduce.add_up, []

    def noting(self, gradients):
        early.append(all_reduces.call_count)
        add_up(self, gradients)
        all_reduces.reset_mock()

    with (
        slow_twins(),
        mock.patch.object(all_reduce, "BUCKET_BYTES", 2048),
        mock.patch.object(GradientAllReduce, "add_up", noting),
        mock.patch.object(all_reduce, "dist", wraps=dist) as spy,
    ):
        all_reduces = spy.all_reduce
        check_against_one_process(alone, "early", "dense", micro_rows=2)
    assert min(early) > 5


def check_order(schedule):
    """What runs is the order that tests/parallel/test_grid.py counts."""
    trainer, ran = Trainer(small_job("dense", rows=4, layout={"pipeline": 2, "schedule": schedule})), []
    with mock.patch.object(pipeline, "make_schedule", wraps=pipeline.make_schedule) as make_schedule:
        trainer.backward(0)
    _, stages, _ = make_schedule.call_args.args

    def noting(stage, method, kind):
        def call(number, *arguments, real=getattr(stage, method), **keywords):  # noqa: B008
            kinds = kind or ("iw" if keywords.get("full_backward", True) else "i")
            ran.append((kinds, stage.stage_index, number))
            return real(number, *arguments, **keywords)

        setattr(stage, method, call)

    for stage in stages:
        for method, kind in (
            ("forward_one_chunk", "f"),
            ("backward_one_chunk", ""),
            ("backward_weight_one_chunk", "w"),
        ):
            noting(stage, method, kind)
    trainer.backward(0)
    assert ran == schedules.order(schedule, 2, 4)[collectives.rank()]


def check_short_step(alone):
    """An epoch's last step has two rows, where the pipeline was laid out for eight."""
    made = small_job("moe", rows=8, layout=PIPELINES[2])
    made.stream.size, made.stream.rows = lambda step: 2 if step == 0 else 8, small_job("moe", rows=2).stream.rows
    wanted = json.loads((Path(alone) / "moe-2.json").read_text())[0]
    assert figures_of(Trainer(made), 0) == pytest.approx(wanted, rel=2e-5, abs=1e-7)


def check_pytorch_reads_it(alone):
    from torch.distributed import checkpoint as dcp

    trainer, folder = Trainer(small_job("moe", layout={"shard": 2})), Path(alone) / "moe-8" / "step-1"
    dcp.load(trainer.state(), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert_identical({name: moe_case.whole(t) for name, t in trainer.state().items()}, stored(folder.parent, 1))


def checks(ranks, alone):
    """By name. Every rank runs them all, in this order."""
    found = {}

    def against_one(name, kind, **changes):
        found[name] = partial(check_against_one_process, alone, name, kind, **changes)

    for name, layout in GOLDEN.get(ranks, {}).items():
        found[f"golden {name}"] = partial(check_golden, layout=layout)
    if ranks == 2:
        for schedule, layout in zip(SCHEDULES, PIPELINES, strict=True):
            against_one(f"fault_05 {schedule}", "dense", layout=layout)
            found[f"order of {schedule}"] = partial(check_order, schedule)
        against_one("fault_06 1f1b", "moe", layout=PIPELINES[0], recompute="all")
        against_one("fault_06 ring", "moe", layout={"expert": 2, "transport": "ring"}, recompute="keep-dispatch")
        against_one("offload", "dense", **{"optim.offload": True})
        found["golden with a blank row"] = partial(check_golden, "padded", layout=PIPELINES[1])
        found["fault_03 expert"] = partial(check_not_finite, {"expert": 2})
        found["fault_03 pipeline"] = partial(check_not_finite, PIPELINES[0])
        found["keep-dispatch trades once"] = check_keep_dispatch
        found["gradients leave early"] = partial(check_sending_early, alone)
        found["a short step"] = partial(check_short_step, alone)
        found["pytorch reads a checkpoint"] = partial(check_pytorch_reads_it, alone)
    if ranks == 3:
        against_one("fault_05 shard", "dense", layout={"shard": 3}, micro_rows=2, recompute="all")
        against_one("fault_06 a rank without rows", "moe", rows=2, layout={"expert": 3}, recompute="all")
        against_one("fault_06 a middle stage", "moe", layout={"pipeline": 3, "schedule": "zero-bubble"})
        found["no rank holds the whole"] = check_never_whole
    if ranks == 4:
        against_one("fault_05 shard x dualpipe-v", "dense", layout={"shard": 2, **PIPELINES[2]})
        against_one("fault_06 expert x shard", "moe", layout={"expert": 2, "shard": 2}, recompute="keep-dispatch")
        against_one("fault_06 expert x dualpipe-v", "moe", layout={"expert": 2, **PIPELINES[2]}, recompute="all")
        found["one owner a matrix"] = partial(check_one_owner, {"shard": 2})
    return found


def run_checks(alone):
    """On each rank. One that fails could leave the others waiting, so the first failure ends the launch."""
    join()
    for name, check in checks(collectives.ranks(), alone).items():
        check()
        dist.barrier()
        print(f"passed: {name}.", flush=True)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_fault_05_and_fault_06_and_the_golden_case_under_each_layout(ranks, alone):
    processes = Processes(run_checks, alone, ranks=ranks)
    processes.wait_for(lambda: False, timeout=1200)
    assert not any(processes.wait(60)), processes.output
    assert all(processes.output.count(f"passed: {name}.") == ranks for name in checks(ranks, alone))
