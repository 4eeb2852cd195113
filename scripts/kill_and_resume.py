"""Kill runs at random moments, start them again, and compare the end with an unbroken run, bit for bit.

The signals are SIGKILL, SIGTERM and SIGHUP. They fall while a run prepares its data, trains, saves, or branches.

python scripts/kill_and_resume.py --kills 100
"""

import argparse
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
os.environ.setdefault("OMP_NUM_THREADS", "1")

from treadle.run.checkpoint_tensors import read_shards
from treadle.run.metrics import read_metrics

from support import tiny_runs
from support.forking import Processes, command

STEPS = 16
FORK = 12
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
PHASES = ("preparing", "preparing", "training", "saving", "training", "saving", "branching")


def ending(run):
    """All that a run leaves, apart from times and paths."""
    state = {name: read().numpy().tobytes() for name, read in read_shards(run / f"checkpoints/step-{STEPS}").items()}
    assert any(key.startswith("optimizer/") for key in state)
    keys = ("step", "loss", "grad_norm", "eval/loss")
    figures = [list(map(line.get, keys)) for line in read_metrics(run)]
    model = {file.name: file.read_bytes() for file in run.glob("model/*")}
    return {"metrics": figures} | state | model


def differing(got, want):
    got, want = ending(got), ending(want)
    return sorted(key for key in got | want if got.get(key) != want.get(key))


def modified(path):
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


class Start:
    """One start of a run, watched through its folder."""

    def __init__(self, words, out, ranks):
        self.out = out
        self.began = time.time()
        self.processes = Processes(command, *words, "--out", out, ranks=ranks)

    def has_claimed(self):
        return modified(self.out / "config.toml") > self.began

    def has_stepped(self):
        return any(line.get("time", 0) > self.began for line in read_metrics(self.out))

    def is_saving(self):
        return any(modified(scratch) > self.began for scratch in self.out.glob("checkpoints/.step-*"))

    def phase(self, is_branch):
        if is_branch and not (self.out / f"checkpoints/step-{FORK}").exists() and not self.has_stepped():
            return "branching"
        if not self.has_claimed():
            return "preparing"
        return "saving" if self.is_saving() else "training"

    def seconds_until(self, condition):
        self.processes.wait_for(condition)
        return time.time() - self.began


class Trial:
    """A recipe on some ranks: a run and a branch of it, first unbroken and then with kills."""

    def __init__(self, name, ranks, folder, rng):
        self.ranks = ranks
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.rng = rng
        self.kills = Counter()
        cadence = ["--save-every", 2, "--eval-every", 5, "--log-every", 1, "--keep-steps", FORK]
        self.words = ["train", *tiny_runs.words(name, folder, STEPS), *cadence]

    def branch_words(self, parent):
        return [*self.words[:2], "--from", parent / f"checkpoints/step-{FORK}", "--batch-rows", 2]

    def run(self, phases):
        """Aim a kill at each of these phases, and return what differs at the end."""
        whole, broken = self.folder / "whole", self.folder / "broken"
        os.environ["TREADLE_CACHE"] = str(self.folder / "cache")
        start = Start(self.words, whole, self.ranks)
        preparing_seconds = start.seconds_until(start.has_claimed)
        start.processes.succeed()
        step_seconds = min(line["step_seconds"] for line in read_metrics(whole) if "loss" in line)

        os.environ["TREADLE_CACHE"] = str(self.folder / "empty-cache")
        for phase in phases:
            if phase == "branching":
                continue
            start = Start(self.words, broken, self.ranks)
            if phase == "preparing":
                self.kill(start, None, preparing_seconds)
            elif phase == "training":
                self.kill(start, start.has_stepped, step_seconds)
            else:
                self.kill(start, start.is_saving, 0.02)
        Start(self.words, broken, self.ranks).processes.succeed()
        differences = differing(broken, whole)
        if "branching" in phases:
            differences += [f"the branch's {key}" for key in self.run_branches(whole, broken)]
        return differences

    def run_branches(self, whole_parent, broken_parent):
        """One kill falls anywhere before the branch's first checkpoint, and one just after it has made its folder."""
        whole, broken = self.folder / "whole-branch", self.folder / "broken-branch"
        start = Start(self.branch_words(whole_parent), whole, self.ranks)
        branching_seconds = start.seconds_until((whole / f"checkpoints/step-{FORK}").exists)
        start.processes.succeed()

        words = self.branch_words(broken_parent)
        self.kill(Start(words, broken, self.ranks), None, branching_seconds, is_branch=True)
        start = Start(words, broken, self.ranks)
        self.kill(start, start.has_claimed, 0.05, is_branch=True)
        Start(words, broken, self.ranks).processes.succeed()
        return differing(broken, whole)

    def kill(self, start, condition, within_seconds, is_branch=False):
        """At a random moment after the condition holds. It counts only if it finds the run alive."""
        if condition is not None:
            start.processes.wait_for(condition)
        time.sleep(self.rng.uniform(0, within_seconds))
        number = self.rng.choice(SIGNALS)
        phase = start.phase(is_branch)
        start.processes.send(number)
        statuses = start.processes.wait(timeout=120)
        assert statuses[0] in (0, -number, 128 + number) or self.ranks > 1, start.processes.output
        assert number == signal.SIGKILL or -signal.SIGKILL not in statuses, "It hung.\n" + start.processes.output
        if statuses[0] != 0:
            self.kills[phase, number.name] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--recipes", nargs="+", choices=list(tiny_runs.RUNS), default=list(tiny_runs.RUNS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    kills = Counter()
    trials = failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TREADLE_CACHE"] = f"{scratch}/cache"
        folder = tiny_runs.prepare(Path(scratch))
        Processes(command, "--version").succeed()  # the first process also starts the server that forks them
        for ranks, name in itertools.cycle(itertools.product(arguments.ranks, arguments.recipes)):
            trial = Trial(name, ranks, folder, rng)
            differences = trial.run(PHASES)
            kills += trial.kills
            trials += 1
            failures += bool(differences)
            outcome = f"DIFFERS in {differences}" if differences else "identical"
            print(f"{name} on {ranks}: {trial.kills.total()} kills, {outcome}", flush=True)
            if kills.total() >= arguments.kills:
                break
    for (phase, name), count in sorted(kills.items()):
        print(f"  {phase:10}{name:8}{count:4}")
    print(f"{kills.total()} kills in {trials} runs with a branch, of which {failures} ended otherwise than unbroken.")
    if failures:
        sys.exit(1)


if __name__ == "__main__":
    main()
