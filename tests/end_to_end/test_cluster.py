"""Real launchers: restarts, signals, two machines and a bucket; and a run that changes its layout as it goes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from treadle.errors import InputError
from treadle.parallel import failure
from treadle.run.checkpoints import Checkpoints
from treadle.step import Trainer
from treadle.storage.remote import locate_folder

from support import TESTS, attempt, logged, relative_error, run, story, summary, weights
from support.bucket import s3_server
from support.forking import Processes, command

pytestmark = pytest.mark.slow

# Python imports a sitecustomize module at start-up. This one makes rank 1 meet with an accident at a step, once.
ACCIDENTS = """
import os, signal
if os.environ.get("RANK") == "1":
    from treadle.step import Trainer

    def step(self, number, *more, real=Trainer.step):
        if os.path.exists(plan := os.path.join(os.path.dirname(__file__), f"at-{number}")):
            accident = open(plan).read()
            os.remove(plan)
            exec(accident)
        return real(self, number, *more)

    Trainer.step = step
"""


@pytest.fixture
def words(tmp_path):
    (tmp_path / "story.txt").write_text(story())
    return ["train", "dense-tiny", "--data", tmp_path / "story.txt", "--steps", 8, "--batch-rows", 4, "--log-every", 1]


def with_accidents(folder, accidents):
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(ACCIDENTS)
    for step, code in accidents.items():
        (folder / f"at-{step}").write_text(code)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_same_run(got, want, limit):
    losses, wanted = logged(got), logged(want)
    assert list(losses) == list(wanted) and losses == pytest.approx(wanted, rel=limit)
    assert summary(got)["eval"]["loss"] == pytest.approx(summary(want)["eval"]["loss"], rel=limit)


def test_ranks_restart_after_an_error_and_save_on_sigterm(words, tmp_path):
    stop = "import time; os.kill(os.getppid(), signal.SIGTERM); time.sleep(2)"
    environment = with_accidents(tmp_path / "site", {3: "raise ValueError('a loose cable')", 5: stop})
    flags = ["--out", tmp_path / "two", "--ranks", 2, "--max-restarts", 1, "--save-every", 2]
    line = [sys.executable, "-m", "treadle", *map(str, words + flags)]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    before, after = done.stderr.split("Restarting")
    assert "Rank 1 failed" in before and "a loose cable" in before and done.stderr.count("Traceback") == 1
    assert "Resuming after step 2" in after and summary(tmp_path / "two")["status"] == "interrupted"
    assert f"Resuming after step {summary(tmp_path / 'two')['steps']}" in run(*words, "--out", tmp_path / "two").err
    run(*words, "--out", tmp_path / "one")
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-5)


def test_ranks_outlast_a_hang_up_under_nohup_and_do_not_restart_after_a_signal_to_one(words, tmp_path):
    hang_up = "import time; os.kill(os.getppid(), signal.SIGHUP); time.sleep(0.5)"
    environment = with_accidents(tmp_path / "site", {1: hang_up, 5: "os.kill(os.getpid(), signal.SIGTERM)"})
    flags = ["--out", tmp_path / "two", "--ranks", 2, "--max-restarts", 1]
    line = ["nohup", sys.executable, "-m", "treadle", *map(str, words + flags)]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 128 + signal.SIGTERM and "Restarting" not in done.stderr, done.stderr
    assert (summary(tmp_path / "two")["status"], summary(tmp_path / "two")["steps"]) == ("interrupted", 6)


def bad_input_on_rank_1(*words):
    def step(*_):
        raise InputError("row 7 is unreadable")

    if os.environ["RANK"] == "1":
        Trainer.step = step
    command(*words)


def test_the_first_error_is_shown_whichever_rank_has_it(words, tmp_path, monkeypatch):
    (tmp_path / "reports").mkdir()
    monkeypatch.setenv(failure.REPORTS, str(tmp_path / "reports"))
    processes = Processes(bad_input_on_rank_1, *words, "--out", tmp_path / "run", ranks=2)
    statuses = processes.wait()
    assert statuses == [1, 2] and "Traceback" not in processes.output  # rank 0 only lost its peer
    error, lasting = failure.find_cause(dict(enumerate(statuses)), tmp_path / "reports")
    assert (str(error), error.exit_status, lasting) == ("row 7 is unreadable", 2, True)

    min((tmp_path / "reports").iterdir()).unlink()  # a rank that is killed reports nothing
    ended = {0: 1, 1: -signal.SIGKILL}
    error, lasting = failure.find_cause(ended, tmp_path / "reports")
    assert str(error).startswith("Rank 1 was killed by SIGKILL") and not lasting


def test_a_run_changes_its_layout_at_each_of_three_stops(tmp_path):
    """benchmarks/layouts_agree.py does this at full size, for every layout."""
    (tmp_path / "story.txt").write_text(story())
    words = ["train", "moe-laptop", "--data", tmp_path / "story.txt", "--tokenizer", "bytes", "--log-every", 1]
    words += ["--steps", 8, "--seq-len", 32, "--model.hidden-size", 32, "--model.num-experts", 4, "--ema", 0.9]
    words += ["--eval-rows", 3, "--sample-tokens", 0]
    run(*words, "--out", tmp_path / "one")
    words += ["--out", tmp_path / "moved"]
    for stop, flags in ((2, "shard 2"), (4, "pipeline 2 --layout.schedule dualpipe-v"), (6, "expert 2")):
        more = ["--stop-after", stop, "--async-save", "--save-every", 1, *f"--layout.{flags}".split()]
        Processes(command, *words, *more, ranks=2).succeed()
    assert "Resuming after step 6" in run(*words).err
    for key in ("loss", "grad_norm"):
        assert logged(tmp_path / "moved", key)[1] == pytest.approx(logged(tmp_path / "one", key)[1], rel=1e-4)
    assert_same_run(tmp_path / "moved", tmp_path / "one", 1e-3)


@pytest.fixture
def bucket(monkeypatch):
    with s3_server(monkeypatch) as server:
        yield server.store


def test_two_machines_train_from_a_bucket_and_survive_a_kill(words, bucket, tmp_path):
    run(*words, "--out", tmp_path / "one")
    bucket.put_file(str(tmp_path / "story.txt"), "loom/text/story.txt")
    words[3:4] = ["s3://loom/text/*.txt", "--checkpoints", "s3://loom/run"]
    environment = with_accidents(tmp_path / "site", {5: "os.kill(os.getpid(), signal.SIGKILL)"})
    torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 2 --local-addr 127.0.0.1 "
    torchrun += f"--rdzv-backend c10d --rdzv-id loom --rdzv-endpoint 127.0.0.1:{free_port()}"
    flags = [*words, "--out", tmp_path / "two", "--layout.shard", 2, "--save-every", 2]
    machines = []
    with (tmp_path / "log").open("a") as log:
        for number in range(2):
            line = [sys.executable, *torchrun.split(), f"--rdzv-conf=is_host={number == 0}", "-m", "treadle", *flags]
            own = environment | {"TREADLE_CACHE": str(tmp_path / f"cache-{number}")}
            machines.append(subprocess.Popen(list(map(str, line)), env=own, stdout=log, stderr=log))
    try:
        assert [machine.wait(600) for machine in machines] == [0, 0], (tmp_path / "log").read_text()
    finally:
        for machine in machines:
            machine.terminate()
    assert "Resuming after step 4" in (tmp_path / "log").read_text()
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-5)
    assert not (tmp_path / "two/checkpoints").exists()
    assert Checkpoints(locate_folder("s3://loom/run")).steps() == [6, 8]
    run("export", "s3://loom/run/step-8", "--out", tmp_path / "export")
    assert relative_error(weights(tmp_path / "export"), weights(tmp_path / "two")) == 0

    missing = attempt(*words[:5], "s3://no-such-bucket/run", *words[6:], "--out", tmp_path / "lost")
    assert missing.status == 2 and "Cannot keep checkpoints in s3://no-such-bucket/run" in missing.err


@pytest.mark.parametrize(
    ("outcome", "exits", "requeued"),
    [("interrupted", 143, True), ("done", 0, False), ("failed", 1, False), ("", 1, False)],
)
def test_the_slurm_script_requeues_only_an_interrupted_run(outcome, exits, requeued, tmp_path):
    """Against stand-ins for Slurm's commands. Without an outcome, the summary is an earlier attempt's."""
    (tmp_path / "summary.json").write_text(json.dumps({"status": "interrupted"}))
    os.utime(tmp_path / "summary.json", (time.time() - 60,) * 2)
    finish = f"sleep 0.05; echo '{json.dumps({'status': outcome})}' > summary.json" if outcome else ""
    stand_ins = {
        "srun": f'echo "$@"; {finish}\nexit {int(outcome != "done")}',
        "scontrol": 'echo "$@" >> asked; echo n1',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": "2"}
    done = subprocess.run(
        ["bash", TESTS.parent / "examples/slurm.sh", ".", "moe"],
        cwd=tmp_path,
        env=slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert "n1:29500" in done.stdout and "-m treadle train moe --out ." in done.stdout
    assert (done.returncode, "requeue 7" in (tmp_path / "asked").read_text()) == (exits, requeued)
