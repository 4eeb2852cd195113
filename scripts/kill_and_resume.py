"""Kill runs at random moments, start them again, and compare the end with an unbroken run, bit for bit.

The signals are SIGKILL, SIGTERM and SIGHUP, in turn. They fall while a run prepares its data, trains, saves or
branches, and while `treadle data prepare` works. One branch is made with `--ranks 2`, and there only the launcher gets
the signal.

python scripts/kill_and_resume.py --kills 100
"""

import argparse
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
os.environ.setdefault("OMP_NUM_THREADS", "1")

from treadle.run.checkpoint_tensors import read_shards
from treadle.run.metrics import read_metrics

from support import story, tiny_runs, write_jsonl
from support.forking import Processes, command

STEPS = 16
FORK = 12
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
PHASES = ("preparing", "training", "saving", "branching")
POST_TRAINING = ("dpo", "kto", "rl", "distill")
ON_TWO_RANKS = ("rl", "dpo", "moe")
PREPARE_KILLS = 6
PREPARE_FILES = 3
PREPARE_FILE_BYTES = 9_000_000
"""Enough that each file is a chunk of its own, for another process."""


class SignalTurns:
    """Each phase gets every signal in turn, from a random first one."""

    def __init__(self, rng):
        self._turns = defaultdict(lambda: itertools.cycle(rng.sample(SIGNALS, len(SIGNALS))))

    def next_for(self, phase):
        return next(self._turns[phase])


def ending(run):
    """All that a run leaves, apart from times and paths."""
    state = {name: read().numpy().tobytes() for name, read in read_shards(run / f"checkpoints/step-{STEPS}").items()}
    assert any(key.startswith("optimizer/") for key in state)
    keys = ("step", "loss", "grad_norm", "eval/loss")
    figures = [list(map(line.get, keys)) for line in read_metrics(run)]
    return {"metrics": figures} | state | contents(run / "model")


def differing(got, want):
    got, want = ending(got), ending(want)
    return sorted(key for key in got | want if got.get(key) != want.get(key))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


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

    def __init__(self, name, ranks, folder, rng, turns=None, branch_flags=()):
        self.ranks = ranks
        self.turns = turns or SignalTurns(rng)
        self.branch_flags = branch_flags
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.rng = rng
        self.kills = Counter()
        cadence = ["--save-every", 2, "--eval-every", 5, "--log-every", 1, "--keep-steps", FORK]
        self.words = ["train", *tiny_runs.words(name, folder, STEPS), *cadence]

    def branch_words(self, parent):
        return [*self.words[:2], "--from", parent / f"checkpoints/step-{FORK}", "--batch-rows", 2, *self.branch_flags]

    def run(self, phases=PHASES):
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
        if self.branch_flags:
            start = Start(words, broken, self.ranks)
            self.kill(start, start.has_stepped, 0.02, is_branch=True)
        Start(words, broken, self.ranks).processes.succeed()
        return differing(broken, whole)

    def kill(self, start, condition, within_seconds, is_branch=False):
        """At a random moment after the condition holds. It counts only if it finds the run alive."""
        if condition is not None:
            start.processes.wait_for(condition)
        time.sleep(self.rng.uniform(0, within_seconds))
        phase = start.phase(is_branch)
        number = self.turns.next_for(phase)
        start.processes.send(number)
        statuses = start.processes.wait(timeout=120)
        assert statuses[0] in (0, -number, 128 + number) or self.ranks > 1, start.processes.output
        assert number == signal.SIGKILL or -signal.SIGKILL not in statuses, "It hung.\n" + start.processes.output
        if statuses[0] != 0:
            self.kills[phase, number.name] += 1


class PrepareTrial:
    """`treadle data prepare` in several processes, first unbroken and then with kills."""

    def __init__(self, folder, rng, turns):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.rng = rng
        self.turns = turns
        self.kills = Counter()
        texts = [story(20, seed) for seed in range(500)]
        count = PREPARE_FILE_BYTES // min(map(len, texts))
        (self.folder / "data").mkdir()
        for number in range(PREPARE_FILES):
            write_jsonl(self.folder / f"data/{number}.jsonl", ({"text": text} for text in rng.choices(texts, k=count)))

    def start(self, out):
        """Returns once the work has begun."""
        words = [sys.executable, "-m", "treadle", "data", "prepare", "data", "--tokenizer", "bpe:300", "--out", out]
        began = time.time()
        process = subprocess.Popen(words, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None and modified(self.folder / f".{out}.new.partial") < began:
            time.sleep(0.005)
        return process

    def run(self):
        os.environ["TREADLE_CACHE"] = str(self.folder / "cache")
        process = self.start("whole")
        began = time.time()
        assert process.wait() == 0
        seconds = time.time() - began
        differences = []
        while self.kills.total() < PREPARE_KILLS:
            out = f"broken-{self.kills.total()}-{self.rng.random()}"
            while not self.finishes(out, seconds):
                pass
            got, want = contents(self.folder / out), contents(self.folder / "whole")
            differences += [name for name in got | want if got.get(name) != want.get(name)]
        return differences + [f"the leftover {path.name}" for path in self.folder.glob(".*.partial")]

    def finishes(self, out, within_seconds):
        process = self.start(out)
        if self.kills.total() < PREPARE_KILLS:
            time.sleep(self.rng.uniform(0, 0.7 * within_seconds))
            number = self.turns.next_for("data prepare")
            process.send_signal(number)
            if process.wait() == -number:
                self.kills["data prepare", number.name] += 1
                return False
        assert process.wait() == 0
        return True


def every_trial(folder, rng):
    """By name, a function that makes it."""
    turns = SignalTurns(rng)
    trials = {
        "prepare": partial(PrepareTrial, folder, rng, turns),
        "branch-with-ranks": partial(Trial, "dense", 1, folder, rng, turns, branch_flags=("--ranks", 2)),
    }
    for name in (*POST_TRAINING, *tiny_runs.RUNS):
        trials[name] = partial(Trial, name, 1, folder, rng, turns)
        if name in ON_TWO_RANKS:
            trials[f"{name}-on-2"] = partial(Trial, name, 2, folder, rng, turns)
    return trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="At least this many. Each trial runs at least once.")
    parser.add_argument("--trials", nargs="+", choices=list(every_trial(None, None)), help="Default: all.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    kills = Counter()
    count = failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TREADLE_CACHE"] = f"{scratch}/cache"
        trials = every_trial(tiny_runs.prepare(Path(scratch)), random.Random(arguments.seed))
        names = arguments.trials or list(trials)
        Processes(command, "--version").succeed()  # the first process also starts the server that forks them
        for count, name in enumerate(itertools.cycle(names), 1):
            began = time.time()
            trial = trials[name]()
            differences = trial.run()
            kills += trial.kills
            failures += bool(differences)
            outcome = f"DIFFERS in {differences}" if differences else "identical"
            print(f"{name}: {trial.kills.total()} kills in {time.time() - began:.0f} s, {outcome}", flush=True)
            if count >= len(names) and kills.total() >= arguments.kills:
                break
    for (phase, name), count in sorted(kills.items()):
        print(f"  {phase:14}{name:8}{count:4}")
    print(f"{kills.total()} kills in {count} trials, of which {failures} ended otherwise than unbroken.")
    if failures:
        sys.exit(1)


if __name__ == "__main__":
    main()
