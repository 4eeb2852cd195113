"""What the benchmarks share: running a command in a new process, and data to run it on."""

import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_memory_mb: float


def python(*words: object) -> Finished:
    """A new process each time, so that its peak memory is its own."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"failed: python {' '.join(map(str, words))}")
    return Finished(output, time.perf_counter() - started, usage.ru_maxrss / 1024)


def train(folder: Path, *words: object) -> dict[str, Any]:
    """`treadle train` with a cache of its own. Returns its summary, with the wall time."""
    os.environ["TREADLE_CACHE"] = str(folder / "cache")
    finished = python("-m", "treadle", "train", *words, "--out", folder / "run")
    return json.loads((folder / "run" / "summary.json").read_text()) | {"wall_seconds": finished.seconds}


def write_ids(path: Path, documents: int, length: int, vocab_size: int) -> Path:
    draw = random.Random(0)
    records = ({"input_ids": draw.choices(range(vocab_size), k=length)} for _ in range(documents))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_config(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def library_text(size: int) -> str:
    """Real text that every machine has: the source of Python's standard library."""
    text = ""
    for file in sorted(Path(os.__file__).parent.glob("*.py")):
        text += file.read_text(encoding="utf-8", errors="ignore")
        if len(text) >= size:
            break
    repeats = size // len(text) + 1
    return (text * repeats)[:size]


def show(**figures: object) -> None:
    """Print one line of JSON."""
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps(rounded), flush=True)
