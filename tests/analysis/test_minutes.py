"""--minutes, on a clock that moves only as steps and evaluations charge it."""

import json
import tomllib

import pytest

from treadle import api
from treadle.analysis import minutes
from treadle.parallel import launch
from treadle.recipes import building
from treadle.recipes.load_settings import load_settings
from treadle.step import Trainer

from support import assert_identical, run, story, summary, weights
from support.forking import Processes

TINY = ("dense-tiny", "--batch-rows", 2, "--eval-rows", 4)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(minutes, "clock", Clock())
    return minutes.clock


@pytest.fixture
def data(tmp_path):
    (tmp_path / "story.txt").write_text(story(300))
    return tmp_path / "story.txt"


def charge(monkeypatch, clock, a_row, compiling=0.0):
    step, evaluate = Trainer.step, Trainer.evaluate

    def timed_step(self, number, *more):
        clock.now += a_row * self.job.stream.size(number) + compiling * (self.optimizer.updates == 0)
        return step(self, number, *more)

    def timed_evaluation(self, done):
        clock.now += a_row / 3 * sum(len(rows) for one in self.job.evaluations for rows in one.sets.values())
        return evaluate(self, done)

    monkeypatch.setattr(Trainer, "step", timed_step)
    monkeypatch.setattr(Trainer, "evaluate", timed_evaluation)


@pytest.mark.parametrize(
    ("flags", "compiling"), [((), 0), (("--eval-every", 1), 0), (("--batch-schedule", 5, 6), 0), ((), 3)]
)
def test_the_whole_command_takes_the_minutes(monkeypatch, clock, tmp_path, data, flags, compiling):
    charge(monkeypatch, clock, 1.0, compiling)
    run("train", *TINY, "--data", data, "--minutes", 2, *flags, "--out", tmp_path / "run")
    assert 110 < round(clock.now, 6) <= 120


def test_the_choice_is_stored_so_the_run_resumes_and_repeats(monkeypatch, clock, tmp_path, data):
    charge(monkeypatch, clock, 1.0)
    command = ("quick", "--data", data, "--batch-rows", 4, "--seq-len", 16, "--minutes", 1, "--out", tmp_path / "run")
    steps = json.loads(run("plan", *command, "--json").out)["steps"]
    assert not (tmp_path / "run").exists()
    run("train", *command, "--stop-after", 2)
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert (config["steps"], config["model"]["depth"], "minutes" in config) == (steps, 2, False)
    charge(monkeypatch, clock, 5.0)  # a slower machine takes over
    assert "Resuming after step 2" in run("train", *command).err
    assert summary(tmp_path / "run")["steps"] == steps
    run("train", tmp_path / "run/config.toml", "--out", tmp_path / "again")
    assert_identical(weights(tmp_path / "again"), weights(tmp_path / "run"))


def test_depth_grows_with_the_time_and_minds_the_data(monkeypatch, clock, tmp_path):
    """Depth d has 15,000 d^3 parameters, and the machine does 5e10 FLOPs a second."""

    def choose(time, tokens, **given):
        def pace(settings, *_):
            size = 15_000 * settings.model.depth**3
            shaped = load_settings(settings, {"seq_len": 100, "batch_rows": 10})
            return minutes.Pace(shaped, 600 * size / 5e10, 0, 0, size, tokens)

        monkeypatch.setattr(minutes, "measure_pace", pace)
        chosen = minutes.choose_length(load_settings("quick", {"minutes": time, **given}), tmp_path, building.build)
        return chosen.model.depth, round(chosen.steps * 1000 / tokens)

    assert [choose(time, 10**9)[0] for time in (0.2, 2, 20, 600)] == [2, 3, 4, 8]
    assert choose(2, 300_000) == (4, 3)  # depth 3 would take eight epochs
    assert choose(2, 10_000) == (2, 4)  # any model would learn this by heart, so the run ends early
    assert choose(2, 10_000, model={"depth": 5}) == (5, 53)


@pytest.mark.slow
def test_the_ranks_choose_under_their_own_layout(monkeypatch, data, tmp_path):
    monkeypatch.setattr(launch, "launch", lambda settings, _: Processes(api.train, settings, ranks=2).succeed())
    flags = ("--minutes", 0.01, "--ranks", 2, "--layout.shard", 2, "--stop-after", 1)
    result = run("train", *TINY, "--data", data, *flags, "--out", tmp_path / "run")
    steps = tomllib.loads((tmp_path / "run/config.toml").read_text())["steps"]
    assert f"minutes here are {steps:,} steps" in result.err
    assert summary(tmp_path / "run")["steps"] == 1
