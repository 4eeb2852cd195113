"""Kill runs at random moments, start them again, and compare the end with an unbroken run, bit for bit.

python scripts/kill_and_resume.py --kills 50
"""

import argparse
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
os.environ.setdefault("OMP_NUM_THREADS", "1")

from treadle.run.checkpoint_tensors import read_shards
from treadle.run.metrics import read_metrics

from support import tiny_runs
from support.forking import Processes, command

STEPS = 12
KILLS_A_RUN = 3


def ending(run):
    """All that a run leaves, apart from times and paths."""
    state = {name: read().numpy().tobytes() for name, read in read_shards(run / f"checkpoints/step-{STEPS}").items()}
    keys = ("step", "loss", "grad_norm", "eval/loss")
    figures = [list(map(line.get, keys)) for line in read_metrics(run)]
    model = {file.name: file.read_bytes() for file in run.glob("model/*")}
    return {"metrics": figures} | state | model


def start_time(run):
    """When the run was last started, which rewrites its record."""
    record = run / "record.json"
    return record.stat().st_mtime_ns if record.exists() else None


def has_reached(run, step, earlier_start):
    last_step = max((line["step"] for line in read_metrics(run)), default=0)
    return start_time(run) != earlier_start and last_step >= step


def trial(name, ranks, kills, folder, rng):
    """Returns how many kills found the run alive, and what differs at its end."""
    whole = Path(tempfile.mkdtemp(dir=folder))
    broken = Path(tempfile.mkdtemp(dir=folder))
    flags = ["--save-every", 2, "--eval-every", 5, "--log-every", 1]
    words = ["train", *tiny_runs.words(name, folder, STEPS), *flags]
    Processes(command, *words, "--out", whole, ranks=ranks).succeed()
    times = [line["time"] for line in read_metrics(whole) if "loss" in line]
    step_seconds = (times[-1] - times[0]) / (STEPS - 1)
    landed = 0
    # Past a random step, or past claiming the folder for 0, at any moment of the next two steps and their save.
    for step in sorted(rng.randrange(STEPS - 2) for _ in range(kills)):
        earlier_start = start_time(broken)
        run = Processes(command, *words, "--out", broken, ranks=ranks)
        run.wait_for(partial(has_reached, broken, step, earlier_start))
        time.sleep(rng.uniform(0, 2 * step_seconds))
        run.send(signal.SIGKILL)
        statuses = run.wait()
        assert set(statuses) <= {0, -signal.SIGKILL}, run.output
        if statuses[0] == -signal.SIGKILL:
            landed += 1
    Processes(command, *words, "--out", broken, ranks=ranks).succeed()
    got, want = ending(broken), ending(whole)
    assert any(key.startswith("optimizer/") for key in want)
    return landed, sorted(key for key in got | want if got.get(key) != want.get(key))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--recipes", nargs="+", choices=list(tiny_runs.RUNS), default=list(tiny_runs.RUNS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    kills = runs = failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TREADLE_CACHE"] = f"{scratch}/cache"
        folder = tiny_runs.prepare(Path(scratch))
        for name, ranks in itertools.cycle(itertools.product(arguments.recipes, arguments.ranks)):
            landed, differing = trial(name, ranks, min(KILLS_A_RUN, arguments.kills - kills), folder, rng)
            kills += landed
            runs += 1
            if differing:
                failures += 1
                print(f"{name} on {ranks}: {landed} kills, DIFFERS in {differing}")
            else:
                print(f"{name} on {ranks}: {landed} kills, identical")
            if kills >= arguments.kills:
                break
    print(f"{kills} kills in {runs} runs, of which {failures} ended otherwise than unbroken.")
    if failures:
        sys.exit(1)


if __name__ == "__main__":
    main()
