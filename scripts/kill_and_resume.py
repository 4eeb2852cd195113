"""Kill runs at random moments, start them again, and compare the end with an unbroken run, bit for bit.

The signals are SIGKILL, SIGTERM and SIGHUP, in turn. They fall while a run prepares its data, trains, saves a
checkpoint, writes its model or branches, and while `treadle data prepare` works. One branch is made with `--ranks 2`,
and there only the launcher gets the signal. A trial also fails if a restart repeats steps that were saved, if a signal
that can be caught loses a step, or if a scratch file is left behind.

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
from treadle.run.checkpoints import Checkpoints
from treadle.run.metrics import read_metrics
from treadle.storage.files import read_json

from support import story, tiny_runs, write_jsonl
from support.forking import POLL_SECONDS, Processes, command

STEPS = 16
FORK = 12
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
PHASES = ("preparing", "training", "saving", "finishing", "branching")
ON_TWO_RANKS = ("rl", "dpo", "moe")
MEASUREMENTS = ("seconds", "per_s", "time", "memory")
"""A figure whose name holds one of these differs from run to run."""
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
    figures = {
        "metrics": [without_measurements(line) for line in read_metrics(run)],
        "summary": without_measurements(read_json(run / "summary.json")),
    }
    return figures | state | contents(run / "model")


def without_measurements(figures):
    return {key: value for key, value in figures.items() if not any(word in key for word in MEASUREMENTS)}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def differences(got, want):
    return [f"{key} differs" for key in sorted(got | want) if got.get(key) != want.get(key)]


def leftovers(folder):
    return [f"{path.name} is left behind" for path in folder.rglob(".*") if path.suffix in (".partial", ".old")]


def newest_checkpoint(run):
    return max(Checkpoints(run / "checkpoints").steps(), default=-1)


def modified(path):
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def seconds_until(condition):
    """Counted in polls, so that the time for which this script is suspended does not count."""
    polls = 0
    while not condition():
        time.sleep(POLL_SECONDS)
        polls += 1
    return polls * POLL_SECONDS


class Start:
    """One start of a run, watched through its folder."""

    def __init__(self, words, out, ranks):
        self.out = out
        self.is_branch = "--from" in words
        self.began = time.time()
        self.processes = Processes(command, *words, "--out", out, ranks=ranks)

    def has_claimed(self):
        return modified(self.out / "config.toml") > self.began

    def last_step(self):
        """Of those that this start has taken, or 0."""
        return max((line["step"] for line in read_metrics(self.out) if line.get("time", 0) > self.began), default=0)

    def has_taken(self, step):
        return self.last_step() >= step

    def is_saving(self):
        return any(modified(scratch) > self.began for scratch in self.out.glob("checkpoints/.*.partial"))

    def has_saved(self, step):
        return newest_checkpoint(self.out) >= step

    def phase(self):
        if self.is_branch and not self.has_saved(FORK):
            return "branching"
        if not self.has_claimed():
            return "preparing"
        if self.is_saving():
            return "saving"
        return "finishing" if self.has_saved(STEPS) else "training"

    def seconds_until(self, condition=lambda: False):
        """Or until the run has ended."""
        return seconds_until(lambda: condition() or not self.processes.running())


class Trial:
    """A recipe on some ranks: a run and a branch of it, first unbroken and then with kills."""

    def __init__(self, name, ranks, folder, rng, turns=None, flags=(), branch_flags=()):
        self.ranks = ranks
        self.turns = turns or SignalTurns(rng)
        self.branch_flags = branch_flags
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.rng = rng
        self.kills = Counter()
        self.faults = []
        self.saved_lines = defaultdict(list)
        """For each run, its lines of metrics that a checkpoint covered at a kill. They must stay as they are."""
        cadence = ["--save-every", 2, "--eval-every", 5, "--log-every", 1, "--keep-steps", FORK]
        self.words = ["train", *tiny_runs.words(name, folder, STEPS), *cadence, *flags]

    def branch_words(self, parent):
        return [*self.words[:2], "--from", parent / f"checkpoints/step-{FORK}", "--batch-rows", 2, *self.branch_flags]

    def run(self, phases=PHASES):
        """Aim a kill at each of these phases, and return what went wrong."""
        whole, broken = self.folder / "whole", self.folder / "broken"
        os.environ["TREADLE_CACHE"] = str(self.folder / "cache")
        start = Start(self.words, whole, self.ranks)
        preparing_seconds = start.seconds_until(start.has_claimed)
        step_seconds = start.seconds_until(partial(start.has_saved, STEPS)) / STEPS
        finishing_seconds = start.seconds_until()
        start.processes.succeed()

        os.environ["TREADLE_CACHE"] = str(self.folder / "empty-cache")
        if "preparing" in phases:
            self.kill(Start(self.words, broken, self.ranks), preparing_seconds)
        targets = {phase: self.rng.randrange(1, FORK) for phase in ("training", "saving") if phase in phases}
        for phase in sorted(targets, key=targets.get):
            start = Start(self.words, broken, self.ranks)
            start.processes.wait_for(partial(start.has_taken, targets[phase]))
            if phase == "saving":
                start.processes.wait_for(start.is_saving)
            self.kill(start, step_seconds / 2)
        if "finishing" in phases:
            start = Start(self.words, broken, self.ranks)
            start.processes.wait_for(partial(start.has_saved, STEPS))
            self.kill(start, finishing_seconds)
        self.finish(self.words, broken, whole)
        if "branching" in phases:
            self.run_branches(whole, broken)
        return self.faults

    def run_branches(self, whole_parent, broken_parent):
        """One kill falls before the branch has its folder, and one between that and its first checkpoint."""
        whole, broken = self.folder / "whole-branch", self.folder / "broken-branch"
        start = Start(self.branch_words(whole_parent), whole, self.ranks)
        loading_seconds = start.seconds_until(start.has_claimed)
        first_save_seconds = start.seconds_until(partial(start.has_saved, FORK))
        start.processes.succeed()

        words = self.branch_words(broken_parent)
        self.kill(Start(words, broken, self.ranks), loading_seconds)
        start = Start(words, broken, self.ranks)
        start.processes.wait_for(start.has_claimed)
        self.kill(start, first_save_seconds)
        if self.branch_flags:
            start = Start(words, broken, self.ranks)
            start.processes.wait_for(partial(start.has_taken, FORK + 1))
            self.kill(start, 0.02)
        self.finish(words, broken, whole)

    def kill(self, start, within_seconds):
        """At a random moment from now on. It counts only if it ends the run."""
        time.sleep(self.rng.uniform(0, within_seconds))
        start.processes.send(signal.SIGSTOP)  # so that the signal falls in the phase that was seen
        phase = start.phase()
        had_stepped = start.has_taken(1)
        number = self.turns.next_for(phase)
        start.processes.send(number)
        start.processes.send(signal.SIGCONT)
        statuses = start.processes.wait(timeout=120)

        expected = {-number, 128 + number}
        if phase == "finishing":
            expected.add(0)  # the signal may come too late
        if self.ranks > 1 and not had_stepped:
            expected.add(1)  # a rank that catches the signal finds that another did not yet
        if not expected.issuperset(statuses):
            self.faults.append(f"{number.name} while {phase} ended in {statuses}:\n{start.processes.output}")
        if any(statuses):
            self.kills[phase, number.name] += 1
        saved_step = newest_checkpoint(start.out)
        if number != signal.SIGKILL and had_stepped and saved_step < start.last_step():
            self.faults.append(f"{number.name} while {phase} lost the steps after {saved_step}")
        self.saved_lines[start.out] += [line for line in read_metrics(start.out) if line["step"] <= saved_step]

    def finish(self, words, broken, whole):
        Start(words, broken, self.ranks).processes.succeed()
        faults = differences(ending(broken), ending(whole)) + leftovers(broken)
        # A run that began again from nothing would end with the same weights, but not with the same times.
        lines = read_metrics(broken)
        faults += [f"step {line['step']} was taken again" for line in self.saved_lines[broken] if line not in lines]
        self.faults += [f"{broken.name}: {fault}" for fault in faults]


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
            time.sleep(POLL_SECONDS)
        return process

    def run(self):
        os.environ["TREADLE_CACHE"] = str(self.folder / "cache")
        process = self.start("whole")
        seconds = seconds_until(lambda: process.poll() is not None)
        assert process.returncode == 0
        faults = []
        for attempt in itertools.count():
            out = f"broken-{attempt}"
            while not self.finishes(out, seconds):
                pass
            faults += differences(contents(self.folder / out), contents(self.folder / "whole"))
            if self.kills.total() >= PREPARE_KILLS:
                return faults + leftovers(self.folder)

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
    trials = {}
    for name in tiny_runs.RUNS:
        trials[name] = partial(Trial, name, 1, folder, rng, turns)
    for name in ON_TWO_RANKS:
        trials[f"{name}-on-2"] = partial(Trial, name, 2, folder, rng, turns)
    trials["async-save"] = partial(Trial, "dense", 1, folder, rng, turns, flags=("--async-save",))
    trials["branch-with-ranks"] = partial(Trial, "dense", 1, folder, rng, turns, branch_flags=("--ranks", 2))
    trials["prepare"] = partial(PrepareTrial, folder, rng, turns)
    return trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="At least this many. Each trial runs at least once.")
    parser.add_argument("--trials", nargs="+", choices=list(every_trial(None, None)), help="Default: all.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup the runs would ignore it too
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
            faults = trial.run()
            kills += trial.kills
            failures += bool(faults)
            outcome = "FAILED: " + "; ".join(faults) if faults else "identical"
            print(f"{name}: {trial.kills.total()} kills in {time.time() - began:.0f} s, {outcome}", flush=True)
            if count >= len(names) and kills.total() >= arguments.kills:
                break
    for (phase, name), number in sorted(kills.items()):
        print(f"  {phase:14}{name:8}{number:4}")
    print(f"{kills.total()} kills in {count} trials, of which {failures} failed.")
    if failures:
        sys.exit(1)


if __name__ == "__main__":
    main()
