"""What many tests share: running commands, reading run folders, and making tiny models and data."""

import io
import json
import random
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch

from treadle import cli
from treadle.recipes import building
from treadle.recipes.load_settings import load_settings
from treadle.run.finding import find_model
from treadle.run.metrics import read_metrics

TESTS = Path(__file__).parents[1]


@dataclass
class Result:
    status: int
    out: str
    err: str


def attempt(*words):
    """Run a command in this process."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with redirect_stdout(out), redirect_stderr(err):
        try:
            cli.main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code if isinstance(exit.code, int) else 1
            err.write(exit.code if isinstance(exit.code, str) else "")
    return Result(status, out.getvalue(), err.getvalue())


def run(*words):
    result = attempt(*words)
    assert result.status == 0, result.err
    return result


def refused(*words):
    """The message of a command that must exit 2."""
    result = attempt(*words)
    assert result.status == 2, result.err
    return result.err


def spawn(*words, timeout=600):
    """Run a command in a new process, as --ranks needs."""
    command = [sys.executable, "-m", "treadle", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    return Result(done.returncode, done.stdout, done.stderr)


def job(recipe, **changes):
    return building.build(load_settings(recipe, changes))


def summary(run_folder):
    return json.loads((Path(run_folder) / "summary.json").read_text())


def logged(run_folder, key="loss"):
    """One metric by step."""
    return {line["step"]: line[key] for line in read_metrics(Path(run_folder)) if key in line}


def weights(model):
    """The tensors of a run, checkpoint or model folder."""
    return {name: read() for name, read in find_model(model).weights.items()}


def assert_identical(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


def relative_error(got, want):
    """Of two tensors, or of two dictionaries of them taken as one vector."""
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        got, want = (torch.cat([part[name].flatten() for name in want]) for part in (got, want))
    return float((got.double() - want.double()).norm() / want.double().norm())


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_ids(path, lengths, vocab_size=256, seed=0):
    draw = random.Random(seed)
    return write_jsonl(path, ({"input_ids": draw.choices(range(vocab_size), k=length)} for length in lengths))


def story(sentences=400, seed=0):
    """Made-up text with enough pattern to learn."""
    draw = random.Random(seed)
    parts = (
        ("The weaver", "A miller", "Her brother", "The old dog", "Zoë"),
        ("mends", "counts", "carries", "forgets", "dyes"),
        ("the red wool", "seven sacks", "a broken loom", "the café's cloth"),
        ("at dawn.", "by the river.", "in silence.\n", "before the fair.\n\n"),
    )
    return " ".join(draw.choice(part) for _ in range(sentences) for part in parts)
