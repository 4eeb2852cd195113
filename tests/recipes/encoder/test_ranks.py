"""Both objectives give one process's result, however the rows are split."""

import pytest

import treadle
from treadle.models.placing import place
from treadle.models.weights import lazy_state_dict
from treadle.parallel.microbatch import Microbatching
from treadle.step import Trainer

from support import assert_identical, job, relative_error, summary, weights
from support.encoder import SHAPE, randomise, tickets, write_csv
from support.forking import Processes

RECIPES = {"encoder-laptop": {}, "classifier": {"class_weights": ["login=3"]}}
SIZES = {"model": SHAPE, "seq_len": 32, "batch_rows": 7, "steps": 4}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(write_csv(tmp_path_factory.mktemp("ranks") / "tickets.csv", tickets()))


def randomised_job(recipe, data, **changes):
    made, twin = (job(recipe, data=data, **SIZES, **RECIPES[recipe], **changes) for _ in range(2))
    place(twin.model, {}, "cpu")
    made.weights.update(lazy_state_dict(randomise(twin.model).state_dict()))
    return made


def trainer(recipe, data, **changes):
    return Trainer(randomised_job(recipe, data, **changes))


def gradient_and_update(trainer):
    trainer.backward(0)
    gradients = {name: grad.clone() for name, grad in trainer.optimizer.gradients().items()}
    trainer.step(0)
    return gradients, {name: p.detach().clone() for name, p in trainer.job.model.named_parameters()}


@pytest.mark.parametrize("recipe", RECIPES)
def test_microbatches_do_not_show(recipe, data):
    whole = trainer(recipe, data)
    assert len(set(whole.job.stream.rows(0, 0, 7).weights.sum(1).tolist())) > 1
    want, _ = gradient_and_update(whole)
    for micro in (Microbatching(1), Microbatching(3, recompute="all"), Microbatching(1, tokens=10)):
        split = trainer(recipe, data, recompute=micro.recompute)
        split.layout.micro = micro
        assert relative_error(gradient_and_update(split)[0], want) < 1e-5


def compare_with(data, wanted):
    for recipe, want in wanted.items():
        for got, part in zip(gradient_and_update(trainer(recipe, data)), want, strict=True):
            assert relative_error(got, {name: got[name].new_tensor(values) for name, values in part.items()}) < 1e-5


@pytest.mark.slow
def test_five_ranks_agree_with_one(data):
    results = {recipe: gradient_and_update(trainer(recipe, data)) for recipe in RECIPES}
    wanted = {recipe: [{n: t.tolist() for n, t in part.items()} for part in both] for recipe, both in results.items()}
    Processes(compare_with, data, wanted, ranks=5).succeed()


def train_all(data, folder, runs):
    for recipe in RECIPES:
        for name, changes in runs:
            treadle.train(randomised_job(recipe, data, out=folder / recipe / name, **changes))


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_shard(data, tmp_path):
    runs = [("whole", {}), ("broken", {"stop_after": 2}), ("broken", {}), ("sharded", {"layout.shard": 2})]
    train_all(data, tmp_path, [("single", {})])
    Processes(train_all, data, tmp_path, runs, ranks=2).succeed()
    for folder in (tmp_path / recipe for recipe in RECIPES):
        assert_identical(weights(folder / "broken"), weights(folder / "whole"))
        for name in ("whole", "sharded"):
            assert relative_error(weights(folder / name), weights(folder / "single")) < 1e-4
            got, want = summary(folder / name)["eval"], summary(folder / "single")["eval"]
            assert got["tokens"] == want["tokens"] and got["loss"] == pytest.approx(want["loss"], rel=1e-5)
