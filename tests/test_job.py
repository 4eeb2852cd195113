"""A job's frozen models and its `prepare`, and sums that an objective only reports."""

from dataclasses import replace
from pathlib import Path

import pytest

from treadle import collectives, loop
from treadle.errors import SettingsError
from treadle.job import Preparation, Prepared
from treadle.objectives.base import Objective
from treadle.objectives.totals import reported
from treadle.ops.logprobs import token_logprobs
from treadle.parallel import launch
from treadle.parallel.choose import check_job
from treadle.run.finding import find_model
from treadle.run.metrics import read_metrics

from support import TESTS, job
from support.forking import Processes

POST = TESTS / "golden" / "post" / "tiny"


def logprobs(model, batch):
    return token_logprobs(model(batch).hidden, model.head(), batch.targets, batch.weights)


class WithOld(Preparation):
    def step(self, layout, step, batches):
        batches = layout.repack(batches)
        found = layout.apply(lambda batch: logprobs(layout.model, batch), batches)
        batches = [replace(batch, extras={"old": old}) for batch, old in zip(batches, found, strict=True)]
        return Prepared(batches, {"prepared": step})


class AgainstFrozen(Objective):
    def __init__(self, frozen):
        self.frozen = frozen

    def counts(self, batch):
        return {"nll": float(batch.weights.sum())}

    def terms(self, model, batch, output):
        own = token_logprobs(output.hidden, model.head(), batch.targets, batch.weights)
        moved = (own - logprobs(self.frozen, batch)).abs()
        sums = {"moved": moved.sum(), "stale": (own - batch.extras["old"]).abs().sum()}
        return {"nll": -own.sum()} | reported(sums, largest={"most_moved": moved.max()})


def make_job(**changes):
    settings = {"init": str(POST / "policy"), "data": [str(POST / "chats.jsonl")], "holdout": 0, "seq_len": 48}
    built = job("chat", **settings, steps=2, batch_rows=3, **changes)
    frozen = find_model(POST / "policy")
    objective = AgainstFrozen(frozen.model)
    return replace(built, objective=objective, frozen={"start": frozen}, prepare=WithOld(), epilogue=None)


def train_sharded(out):
    built = make_job(micro_rows=1, **{"layout.shard": 2})
    launch.join(built.settings)
    loop.train(built, Path(out))
    assert collectives.local(built.frozen_models[0].blocks()[0].mlp.up_proj.weight).shape[0] == 24
    launch.leave()


def test_prepare_sees_the_current_weights_and_a_frozen_model_keeps_its_own_on_any_layout(tmp_path):
    ranks = Processes(train_sharded, tmp_path / "sharded", ranks=2)
    loop.train(make_job(), tmp_path / "alone")
    first, second = read_metrics(tmp_path / "alone")
    assert (first["prepared"], second["prepared"]) == (0, 1)
    assert max(first["moved"], first["stale"], second["stale"]) < 1e-4
    assert second["moved"] > 5 * second["most_moved"] > 0.01
    assert ranks.wait() == [0, 0], ranks.output
    sharded = read_metrics(tmp_path / "sharded")[-1]
    for key in ("loss", "grad_norm", "moved", "most_moved"):
        assert sharded[key] == pytest.approx(second[key], rel=1e-3)


def test_a_pipeline_is_refused():
    with pytest.raises(SettingsError, match=r"--layout\.shard 2"):
        check_job(make_job(ranks=2, **{"layout.pipeline": 2}))
