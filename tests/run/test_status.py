"""`treadle status`, the run's log, and a resume's reading of the metrics."""

import json
import signal
import tracemalloc

import pytest

from treadle.run.log import read_log
from treadle.run.metrics import MetricsFile, read_metrics

from support import attempt, logged, run, story
from support.forking import Processes, command


@pytest.fixture
def words(tmp_path):
    (tmp_path / "story.txt").write_text(story(30))
    shape = ["--tokenizer", "bytes", "--seq-len", 16, "--batch-rows", 4, "--model.depth", 1, "--log-every", 1]
    return ["train", "quick", "--data", tmp_path / "story.txt", *shape, "--out", tmp_path / "run"]


def status(folder):
    return json.loads(run("status", folder, "--json").out)


def test_a_run_is_running_then_dead_then_stopped(words, tmp_path):
    out = tmp_path / "run"
    words += ["--steps", 100_000, "--save-every", 2, "--eval-every", 2]
    training = Processes(command, *words)
    assert training.wait_for(lambda: len(logged(out)) > 4), training.output
    assert status(out)["status"] == "running"
    training.send(signal.SIGKILL)
    training.wait()

    dead = status(out)
    assert (dead["status"], dead["step"], dead["steps"]) == ("dead", max(logged(out)), 100_000)
    assert 0 < dead["best_step"] <= dead["saved_step"] <= dead["step"]
    assert dead["seconds_left"] > 99_000 * min(logged(out, "step_seconds").values())
    assert any("may learn it by heart" in text for text in dead["notices"])  # said before the folder was made
    assert not any(text.startswith("step ") for text in dead["notices"])

    run(*words, "--stop-after", dead["step"] + 1)
    table = run("status", tmp_path).out
    assert table.splitlines()[1].split()[:3] == ["run", "stopped", f"{dead['step'] + 1}/100,000"]
    assert table.count("may learn it by heart") == 1


def test_the_log_holds_all_that_each_start_printed(words, tmp_path):
    first, second = run(*words, "--steps", 4, "--stop-after", 2), run(*words, "--steps", 4)
    entries = list(read_log(tmp_path / "run"))
    assert "".join(entry.text + "\n" for entry in entries if entry.kind == "result") == first.out + second.out
    assert "".join(entry.text + "\n" for entry in entries if entry.kind != "result") == first.err + second.err
    done = status(tmp_path / "run")
    assert (done["status"], done["step"], done["seconds_left"]) == ("done", 4, 0)


def test_the_error_that_ended_a_run_is_among_its_notices(words, tmp_path):
    result = attempt(*words, "--steps", 9, "--optim.lr", 1e29)
    failed = status(tmp_path / "run")
    assert failed["status"] == "failed"
    assert result.err.endswith(f"treadle: {failed['notices'][-1]}\n")


def test_a_resume_sets_damaged_lines_of_metrics_aside(words, tmp_path):
    run(*words, "--steps", 4, "--stop-after", 3)
    path = tmp_path / "run" / "metrics.jsonl"
    first, second, *rest = path.read_bytes().splitlines(keepends=True)
    damaged = second[:20] + bytes(40) + b"\xff" + second[60:] + b"[1]\n"
    path.write_bytes(b"".join([first, damaged, *rest, b'{"step": 4, "lo']))
    assert "metrics.jsonl, line 2: not a line of metrics" in run(*words, "--steps", 4).err
    assert list(logged(tmp_path / "run")) == [1, 3, 4]
    assert (tmp_path / "run" / "metrics-damaged.txt").read_bytes() == damaged
    assert len(path.read_bytes().splitlines()) == len(read_metrics(tmp_path / "run"))


def test_a_resume_holds_one_line_of_metrics_at_a_time(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps({"step": step, "note": "x" * 1000}) + "\n" for step in range(1, 3001)))
    tracemalloc.start()
    MetricsFile(tmp_path, resumed_after=2500).close()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, 2501))
