"""Many token shards under a low limit on open files, and a huge corpus beside a small one.

python benchmarks/large_corpus.py shards [FILES]     A restart on 10,000 shards of 1 MB, beside one on 10
python benchmarks/large_corpus.py memory [GIGABYTES] A run and a branch on 100 GB, beside the same on 1 GB

The shards are sparse files, which take little of the disk. They are all hashed once, at about a gigabyte a second.
"""

import os
import random
import resource
import struct
import sys
import tempfile
import time
from pathlib import Path

from common import Finished, python, show

from treadle.storage.fingerprints import SETTLED_SECONDS

OPEN_FILES = 1024
END_OF_TEXT = 256
RUN = ["dense-tiny", "--tokenizer", "bytes", "--model.vocab-size", 384, "--batch-rows", 64, "--eval-rows", 64]


def write_shards(folder: Path, files: int, size: int) -> Path:
    """In llm.c's format. Each begins and ends with documents of its own, and between them has a hole of zeros."""
    folder.mkdir(parents=True)
    draw = random.Random(0)
    for number in range(files):
        ids = [END_OF_TEXT if draw.random() < 0.01 else draw.randrange(256) for _ in range(1000)]
        text = struct.pack("<1000H", *ids)
        with (folder / f"shard_{number:06}.bin").open("wb") as file:
            file.write(struct.pack("<3i", 20240520, 1, (size - 1024) // 2).ljust(1024, b"\0") + text)
            file.seek(size - len(text))
            file.write(struct.pack("<1000H", *reversed(ids)))
    time.sleep(SETTLED_SECONDS)
    return folder


def train(folder: Path, name: str, *words: object) -> Finished:
    os.environ["TREADLE_CACHE"] = str(folder / "cache")
    return python("-m", "treadle", "train", *words, "--out", folder / name)


def restart_seconds(folder: Path, files: int) -> float:
    """A restart's whole process: it also takes its step, and saves."""
    words = [*RUN, "--data", write_shards(folder / "shards", files, 2**20), "--steps", 100]
    first = train(folder, "run", *words, "--stop-after", 1)
    restart = train(folder, "run", *words, "--stop-after", 2)
    show(shards=files, first_seconds=first.seconds, restart_seconds=restart.seconds, memory_mb=restart.peak_memory_mb)
    return restart.seconds


def memory_mb(folder: Path, gigabytes: int) -> float:
    shards = write_shards(folder / "shards", 5 * gigabytes, 200 * 10**6)
    run = train(folder, "run", *RUN, "--data", shards, "--steps", 200)
    branch = train(folder, "branch", RUN[0], "--from", folder / "run", "--steps", 250)
    show(
        gigabytes=gigabytes,
        run_seconds=run.seconds,
        run_memory_mb=run.peak_memory_mb,
        branch_seconds=branch.seconds,
        branch_memory_mb=branch.peak_memory_mb,
    )
    return max(run.peak_memory_mb, branch.peak_memory_mb)


def main() -> None:
    measure, small, large = {"shards": (restart_seconds, 10, 10_000), "memory": (memory_mb, 1, 100)}[sys.argv[1]]
    if len(sys.argv) > 2:
        large = int(sys.argv[2])
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    with tempfile.TemporaryDirectory() as folder:
        base = measure(Path(folder) / "small", small)
        show(ratio=measure(Path(folder) / "large", large) / base)


if __name__ == "__main__":
    main()
