"""Stopping, killing, signalling and resuming a run, and what becomes of its checkpoints."""

import errno
import fcntl
import itertools
import json
import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from treadle import collectives
from treadle.objectives.tokens import TokenObjective
from treadle.run.checkpoint_tensors import read_shards
from treadle.run.metrics import read_metrics
from treadle.step import Trainer

from support import TESTS, assert_identical, attempt, job, logged, refused, run, summary, tiny_runs, weights
from support.forking import Processes, command, join


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """Twenty steps, of which seven make an epoch and five the warm-up."""
    data = tmp_path_factory.mktemp("data") / "ids.bin"
    np.random.default_rng(0).integers(256, size=28 * 32 + 1).astype("<u2").tofile(data)
    flags = ["--steps", 20, "--batch-rows", 4, "--schedule.warmup-steps", 5, "--optim.lr", 0.01, "--log-every", 1]
    test = data.with_name("test.bin")
    np.fromfile(data, "<u2")[:-1].tofile(test)
    return ["train", "dense-tiny", "--data", data, "--eval-data", test, "--eval-rows", 4, *flags]


@pytest.fixture(scope="module")
def unbroken(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    run(*words, "--out", out)
    return out


@pytest.fixture(scope="module")
def halfway(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("halfway") / "run"
    run(*words, "--out", out, "--save-every", 5, "--eval-every", 0, "--stop-after", 10)
    return out


@pytest.fixture
def stopped(halfway, tmp_path):
    """A run with checkpoints of steps 5 and 10."""
    return shutil.copytree(halfway, tmp_path / "run")


def saved(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").glob("step-*"))


def state(out, step):
    return {name: read() for name, read in read_shards(out / f"checkpoints/step-{step}").items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_run(got, want):
    assert_identical(weights(got), weights(want))
    assert_identical(state(got, 20), state(want, 20))
    for key in ("loss", "lr", "grad_norm", "tokens"):
        assert logged(got, key) == logged(want, key)
    assert [line["step"] for line in read_metrics(got) if "loss" in line] == list(range(1, 21))
    assert summary(got)["eval"] == summary(want)["eval"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_fault_21_fault_22_stops_in_any_epoch_and_phase_change_nothing(optimizer, words, tmp_path):
    words = [*words, "--optim.name", optimizer, "--model.residual-dropout", 0.1, "--model.attention-dropout", 0.1]
    run(*words, "--out", tmp_path / "whole")
    for stop in (3, 7, 10, 19):
        torch.manual_seed(stop)  # nothing may carry over in the process
        run(*words, "--out", tmp_path / "parts", "--stop-after", stop)
        assert (summary(tmp_path / "parts")["status"], summary(tmp_path / "parts")["steps"]) == ("stopped", stop)
    run(*words, "--out", tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize(
    "change", [("--steps", 30), ("--optim.lr", 0.02), ("--schedule.floor", 0.5), ("--model.hidden-size", 64)], ids=str
)
def test_fault_22_a_changed_definition_is_refused_with_the_difference(change, words, stopped):
    before = contents(stopped)
    message = refused(*words, "--out", stopped, *change)
    assert change[0][2:].replace("-", "_") in message
    assert f"-> {change[1]}" in message and "--init" in message
    assert contents(stopped) == before


def test_data_may_move_but_not_change(words, stopped, unbroken, tmp_path):
    moved = tmp_path / "moved.bin"
    moved.write_bytes(words[3].read_bytes() + b"\1\0")
    assert "data (by content)" in refused(*words, "--data", moved, "--out", stopped)
    shutil.copy(words[3], moved)
    run(*words, "--data", moved, "--out", stopped)
    assert_same_run(stopped, unbroken)


def test_a_finished_run_does_nothing(words, unbroken):
    before = contents(unbroken)
    assert "already finished" in run(*words, "--out", unbroken).err
    assert contents(unbroken) == before


def test_config_toml_repeats_a_run_and_resumes_it(stopped, unbroken, tmp_path):
    run("train", stopped / "config.toml", "--out", tmp_path / "again")
    run("train", stopped / "config.toml", "--out", stopped)
    for out in (tmp_path / "again", stopped):
        assert_same_run(out, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 4])
def test_fault_23_a_run_saved_on_two_ranks_goes_on_on_any_number(ranks, words, unbroken, tmp_path):
    Processes(command, *words, "--out", tmp_path, "--stop-after", 10, ranks=2).succeed()
    Processes(command, *words, "--out", tmp_path, ranks=ranks).succeed()
    assert logged(tmp_path, "tokens") == logged(unbroken, "tokens")
    assert logged(tmp_path) == pytest.approx(logged(unbroken), rel=1e-5)
    assert json.loads((tmp_path / "record.json").read_text())["hardware"]["ranks"] == ranks


def die_at(count, words):
    """kill -9 just before the count-th time that a checkpoint or the model is opened, renamed or deleted."""
    moments = itertools.count()

    def hook(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or (event == "open" and arguments[2] & 3)
        if changes and ".partial" in str(arguments) and next(moments) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    command(*words)


@pytest.mark.slow
def test_fault_24_a_kill_at_each_stage_of_a_save_loses_nothing(words, unbroken, tmp_path):
    run(*words, "--out", tmp_path / "start", "--save-every", 9, "--keep-last", 1, "--stop-after", 18)
    newest = set()
    for count in itertools.count(6, 5):  # the first are record.json, config.toml and metrics.jsonl
        out = shutil.copytree(tmp_path / "start", tmp_path / str(count))
        dying = Processes(die_at, count, [*words, "--out", out, "--keep-last", 1])
        if dying.wait() != [-signal.SIGKILL]:
            break
        newest.add(tuple(step for step in saved(out) if step >= 18))  # an earlier one is kept as the best
        assert "damaged" not in run(*words, "--out", out).err
        assert_same_run(out, unbroken)
    assert dying.wait() == [0], dying.output
    assert {(18,), (20,)} <= newest <= {(18,), (18, 20), (20,)}


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.safetensors", flip_a_bit),
        ("*.safetensors", Path.unlink),
        ("*.safetensors", lambda file: os.truncate(file, 100)),
        ("progress.json", flip_a_bit),
        ("manifest.json", flip_a_bit),
        ("manifest.json", Path.unlink),
        ("model/config.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(pattern, damage, words, stopped, unbroken):
    damage(next((stopped / "checkpoints/step-10").glob(pattern)))
    assert "damaged" in refused("sample", stopped / "checkpoints/step-10", "--prompt", "1")
    said = run(*words, "--out", stopped).err
    assert "step-10 is damaged" in said and "after step 5" in said
    assert_same_run(stopped, unbroken)


def test_with_no_sound_checkpoint_the_run_does_not_quietly_start_anew(words, stopped):
    for file in stopped.glob("checkpoints/*/*.safetensors"):
        flip_a_bit(file)
    before = contents(stopped / "checkpoints"), read_metrics(stopped)
    assert "No sound checkpoint" in refused(*words, "--out", stopped)
    assert (contents(stopped / "checkpoints"), read_metrics(stopped)) == before


def with_a_file_size_limit(size, words):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    command(*words)


@pytest.mark.slow
def test_a_write_that_the_system_cuts_short_keeps_the_earlier_checkpoints(words, stopped, unbroken):
    failing = Processes(with_a_file_size_limit, 400_000, [*words, "--out", stopped])
    assert failing.wait() == [1]
    assert "earlier checkpoints are intact" in failing.output and "Traceback" not in failing.output
    assert sorted(os.listdir(stopped / "checkpoints")) == ["step-10", "step-5"]
    run(*words, "--out", stopped)
    assert_same_run(stopped, unbroken)


@pytest.mark.parametrize("place", ["metrics.jsonl", "manifest.json", "treadle.json", "summary.json"])
def test_a_full_disk_gives_a_message_and_the_run_goes_on_later(place, words, stopped, unbroken, monkeypatch):
    def open_unless_full(path, mode="r", *arguments, original=Path.open, **keywords):
        if place in path.name and "r" not in mode:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return original(path, mode, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_unless_full)
        result = attempt(*words, "--out", stopped)
    assert result.status == 1 and "No space left" in result.err
    run(*words, "--out", stopped)
    assert_same_run(stopped, unbroken)


def test_the_newest_two_are_kept_and_those_asked_for(words, tmp_path):
    run(*words, "--out", tmp_path, "--save-every", 3, "--keep-every", 8, "--keep-steps", 2, 11)
    assert saved(tmp_path) == [2, 8, 11, 16, 18, 20]


def test_a_run_saves_by_the_clock(words, tmp_path):
    assert job("quick").settings.save_minutes == 10
    run(*words, "--out", tmp_path, "--save-every", 0, "--save-minutes", 1e-9, "--keep-last", 9, "--stop-after", 3)
    assert saved(tmp_path) == [1, 2, 3]


def poisoned(steps, patch=setattr):
    """The last rank's gradient is NaN in these steps, from 1."""
    backward, terms, now = Trainer.backward, TokenObjective.terms, {}

    def noting(trainer, step):
        now["bad"] = step + 1 in steps and collectives.rank() == collectives.ranks() - 1
        return backward(trainer, step)

    def poisoning(objective, model, batch, output):
        if now["bad"]:
            output.hidden.register_hook(lambda gradient: gradient * torch.nan)
        return terms(objective, model, batch, output)

    patch(Trainer, "backward", noting)
    patch(TokenObjective, "terms", poisoning)


def skip_a_step(words):
    join()
    poisoned([3])
    trainer = Trainer(job("dense-tiny", batch_rows=4))
    trainer.step(1)
    before = {name: tensor.clone() for name, tensor in trainer.state().items()}
    assert not trainer.step(2).finite
    assert_identical(trainer.state(), before)
    command(*words)


@pytest.mark.slow
def test_fault_03_a_nan_on_one_rank_changes_nothing_on_any_and_is_logged(words, tmp_path):
    flags = ["--out", tmp_path, "--skip-bad-steps", 1, "--log-every", 0, "--stop-after", 4]
    assert "Step 3 was skipped, as it is not finite" in Processes(skip_a_step, [*words, *flags], ranks=2).succeed()
    assert logged(tmp_path, "skipped") == {3: True}
    assert all(tensor.isfinite().all() for tensor in state(tmp_path, 4).values())


@pytest.mark.parametrize("allowed", [0, 3])
def test_fault_03_repeated_nans_fail_the_run_and_a_sound_checkpoint_stays(allowed, words, stopped, monkeypatch):
    sound = state(stopped, 10)
    poisoned(range(11, 21), monkeypatch.setattr)
    result = attempt(*words, "--out", stopped, "--skip-bad-steps", allowed, "--save-every", 1)
    assert result.status == 1 and f"Step {11 + allowed} is not finite" in result.err
    assert summary(stopped)["status"] == "failed"
    assert_identical(state(stopped, saved(stopped)[-1]), sound)


def signalled(numbers, words):
    """The last rank gets each signal in the step that is its key."""
    step = Trainer.step

    def stepping(trainer, done, *more):
        if done + 1 in numbers and collectives.rank() == collectives.ranks() - 1:
            os.kill(os.getpid(), numbers[done + 1])
        return step(trainer, done, *more)

    Trainer.step = stepping
    command(*words)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGTERM, 2)])
def test_sigusr1_saves_and_other_signals_save_and_stop(number, ranks, words, unbroken, tmp_path):
    processes = Processes(signalled, {3: signal.SIGUSR1, 6: number}, [*words, "--out", tmp_path], ranks=ranks)
    assert processes.wait() == [128 + number] * ranks, processes.output
    assert (saved(tmp_path), summary(tmp_path)["status"]) == ([3, 6], "interrupted")
    run(*words, "--out", tmp_path)
    assert logged(tmp_path) == pytest.approx(logged(unbroken), rel=1e-5 * (ranks - 1), abs=0)


def test_a_second_process_on_the_folder_is_refused(words, stopped):
    before = contents(stopped)
    with (stopped / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another process" in refused(*words, "--out", stopped)
        assert "Another process" in refused(*words, "--out", stopped, "--ranks", 2)
    assert contents(stopped) == before


@pytest.mark.slow
def test_the_launcher_passes_on_signals_and_its_ranks_die_with_it(words, tmp_path):
    out = tmp_path / "run"
    words = [*words, "--out", out, "--steps", 100_000, "--save-every", 0, "--eval-every", 0]

    def wait_for(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline, (tmp_path / "log").read_text()
            time.sleep(0.05)

    with (tmp_path / "log").open("w") as log:
        launcher = subprocess.Popen([sys.executable, "-m", "treadle", *map(str, words), "--ranks", "2"], stderr=log)
    try:
        wait_for(lambda: read_metrics(out) or launcher.poll() is not None)
        ranks = psutil.Process(launcher.pid).children()
        assert len(ranks) == 2
        assert "Another process" in refused(*words)
        launcher.send_signal(signal.SIGUSR1)
        wait_for(lambda: saved(out))
    finally:
        launcher.kill()
        launcher.wait()

    def ended(rank):
        try:
            return rank.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(ended, ranks)))
    step = saved(out)[-1]
    assert f"after step {step}" in run(*words, "--stop-after", step + 1).err


def test_fault_31_saved_names_do_not_depend_on_compiling_or_recomputing(words, stopped, monkeypatch):
    compiled, names = [], state(stopped, 10).keys()

    def compile_without_a_compiler(model, original=torch.compile, **keywords):
        compiled.append(model)
        return original(model, backend="eager")

    monkeypatch.setattr(torch, "compile", compile_without_a_compiler)
    run(*words, "--out", stopped, "--compile", "True", "--recompute", "all", "--stop-after", 11)
    assert compiled
    assert state(stopped, 11).keys() == names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "phases"),
    [("moe", 2, ["training", "saving"]), ("lora", 1, ["preparing", "finishing"]), ("encoder", 1, ["branching"])],
)
def test_kills_at_random_moments_change_no_bit(name, ranks, phases, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))  # the trial changes it
    script = runpy.run_path(str(TESTS.parent / "scripts" / "kill_and_resume.py"))
    trial = script["Trial"](name, ranks, tiny_runs.prepare(tmp_path), random.Random(0))
    assert trial.run(phases) == []
    assert trial.kills.total()


@pytest.mark.parametrize("name", tiny_runs.RUNS)
def test_fault_21_every_recipe_stops_and_goes_on_from_its_config_toml(name, tmp_path):
    words = ["train", *tiny_runs.words(name, tiny_runs.prepare(tmp_path)), "--log-every", 1]
    run(*words, "--out", tmp_path / "whole")
    files = [path for path in (tmp_path / "whole").rglob("[!.]*") if path.is_file()]
    assert {file.stat().st_mode for file in files} == {(tmp_path / "story.txt").stat().st_mode}, "others may read them"
    run("train", tmp_path / "whole/config.toml", "--out", tmp_path / "parts", "--stop-after", 1)
    run(*words, "--out", tmp_path / "parts")
    assert_identical(state(tmp_path / "parts", 4), state(tmp_path / "whole", 4))
    assert summary(tmp_path / "parts")["eval"] == summary(tmp_path / "whole")["eval"]
