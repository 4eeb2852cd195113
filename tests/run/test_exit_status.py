"""Exit status 0 means that all that was asked for was done."""

import os
import signal
import subprocess
import sys
import tomllib

import pytest

from treadle.recipes import building
from treadle.step import Trainer

from support import attempt, refused, run, story, summary
from support.forking import Processes, command


@pytest.fixture
def words(tmp_path):
    (tmp_path / "story.txt").write_text(story(100), encoding="utf-8")
    flags = ["--steps", 6, "--batch-rows", 2, "--log-every", 1, "--eval-rows", 2]
    return ["train", "dense-tiny", "--data", tmp_path / "story.txt", *flags, "--out", tmp_path / "run"]


def in_third_step(action, patch=setattr):
    def step(trainer, done, *more, real=Trainer.step):
        if done == 2:
            action()
        return real(trainer, done, *more)

    patch(Trainer, "step", step)


def interrupt(monkeypatch):
    in_third_step(lambda: signal.raise_signal(signal.SIGTERM), monkeypatch.setattr)


def test_an_interrupted_run_is_exported_only_on_request(words, tmp_path, monkeypatch):
    interrupt(monkeypatch)
    assert attempt(*words).status == 128 + signal.SIGTERM
    export = ["export", words[-1], "--out", tmp_path / "exported"]
    assert "--weights last" in refused(*export)
    (words[-1] / "summary.json").unlink()  # as after a kill
    assert "--weights last" in refused(*export)
    run(*export, "--weights", "last")


def test_an_interrupted_sweep_stops_and_names_the_runs_that_failed(words, monkeypatch):
    interrupt(monkeypatch)
    result = attempt("sweep", *words[1:], "--vary", "tokenizer=./missing,bytes,bpe:300")
    assert result.status == 128 + signal.SIGTERM
    assert "1 of 3 runs failed" in result.err and "Run 3 of 3" not in result.err


def test_a_repeat_takes_neither_the_checkpoints_nor_the_repository_nor_the_trust_of_its_run(
    words, tmp_path, monkeypatch
):
    pushed = []
    monkeypatch.setattr("treadle.run.shipping.push", lambda folder, *_: pushed.append(folder.parent.name))
    flags = ["--checkpoints", tmp_path / "elsewhere", "--push-to", "zoe/loom", "--trust-remote-code"]
    run(*words, *flags, "--stop-after", 2)
    moved = words[-1].rename(tmp_path / "moved")
    assert "Resuming" not in run("train", moved / "config.toml", "--out", tmp_path / "repeat").err
    repeat = tomllib.loads((tmp_path / "repeat/config.toml").read_text())
    assert not {"checkpoints", "push_to"} & repeat.keys() and not repeat["trust_remote_code"]
    assert "Resuming after step 2" in run("train", moved / "config.toml").err
    assert pushed == ["run", "moved"]


def hang_up(handler, words):
    signal.signal(signal.SIGHUP, handler)
    in_third_step(lambda: signal.raise_signal(signal.SIGHUP))
    command(*words)


def ask_to_save_early(_, words):
    def build(settings, real=building.build):
        signal.raise_signal(signal.SIGUSR1)
        return real(settings)

    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    building.build = build
    command(*words)


def close_pipe(stream, words):
    def close():
        reading, writing = os.pipe()
        os.close(reading)
        os.dup2(writing, stream)

    in_third_step(close)
    command(*words)


def lose_terminal(_, words):
    """As a dropped ssh session does: writing to the terminal fails, and SIGHUP arrives."""
    far_end, terminal = os.openpty()
    os.dup2(terminal, sys.stderr.fileno())
    os.environ["TERM"] = "xterm"

    def drop():
        os.close(far_end)
        signal.raise_signal(signal.SIGHUP)

    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    in_third_step(drop)
    command(*words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accident", "how", "exit_status", "status", "steps"),
    [
        (hang_up, signal.SIG_DFL, 129, "interrupted", 3),
        (hang_up, signal.SIG_IGN, 0, "done", 6),
        (ask_to_save_early, None, 0, "done", 6),
        (lose_terminal, None, 129, "interrupted", 3),
        (close_pipe, 2, 141, "interrupted", 3),
        (close_pipe, 1, 141, "done", 6),
    ],
)
def test_a_hang_up_or_a_closed_pipe_saves(accident, how, exit_status, status, steps, words):
    process = Processes(accident, how, words)
    assert process.wait() == [exit_status], process.output
    assert "Error" not in process.output
    assert (summary(words[-1])["status"], summary(words[-1])["steps"]) == (status, steps)
    assert (words[-1] / f"checkpoints/step-{steps}").is_dir()


ABORTING_IN_TEARDOWN = """
import atexit, os
from treadle import cli

class LikeGloo:
    def __del__(self, abort=os.abort):
        abort()

def run(words):
    atexit.register(print, "tidied up")
    if words == ["interrupted"]:
        raise KeyboardInterrupt

lingering = LikeGloo()
cli._run = run
cli.main()
"""


@pytest.mark.parametrize(("word", "status"), [("done", 0), ("interrupted", 130)])
def test_a_rank_runs_its_exit_handlers_and_ends_before_a_thread_can_abort_it(word, status):
    words = [sys.executable, "-c", ABORTING_IN_TEARDOWN, word]
    alone = subprocess.run(words, capture_output=True, text=True)
    assert alone.returncode == -signal.SIGABRT
    as_rank = os.environ | {"RANK": "0", "WORLD_SIZE": "2"}
    rank = subprocess.run(words, capture_output=True, text=True, env=as_rank)
    assert rank.returncode == status
    assert rank.stdout.endswith("tidied up\n")
