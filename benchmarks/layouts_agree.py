"""Eight steps of moe-laptop under every layout, and in a run that changes layout three times, against one process.

    python benchmarks/layouts_agree.py book.txt

It exits 1 if the first step's loss or gradient norm is off by more than 1e-4, or a later loss by more than 1e-3.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from treadle.run.metrics import read_metrics

LAYOUTS = [
    "--ranks 2 --layout.shard 2",
    "--ranks 4 --layout.shard 2",
    "--ranks 2 --layout.expert 2",
    "--ranks 2 --layout.expert 2 --layout.transport ring",
    "--ranks 4 --layout.expert 2 --layout.shard 2",
    "--ranks 2 --layout.pipeline 2",
    "--ranks 2 --layout.pipeline 2 --layout.schedule zero-bubble",
    "--ranks 2 --layout.pipeline 2 --layout.schedule dualpipe-v",
    "--ranks 4 --layout.pipeline 2 --layout.expert 2 --layout.schedule zero-bubble",
    "--ranks 4 --layout.pipeline 2 --layout.expert 2 --layout.schedule dualpipe-v",
]
CHANGING = [f"{LAYOUTS[4]} --stop-after 2", f"{LAYOUTS[7]} --stop-after 4", "--ranks 3 --stop-after 6", LAYOUTS[3]]


def train(data: str, *legs: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as out:
        for flags in legs:
            words = ["train", "moe-laptop", "--data", data, "--out", out, *f"--steps 8 --log-every 1 {flags}".split()]
            done = subprocess.run([sys.executable, "-m", "treadle", *words], capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
        return [line for line in read_metrics(Path(out)) if "loss" in line]


def main(data: str) -> None:
    alone, agree = train(data, ""), True
    print("| Layout | First loss | First gradient norm | Later losses |\n|---|---|---|---|")
    for name, legs in {**{f"`{flags}`": [flags] for flags in LAYOUTS}, "Changed at three stops": CHANGING}.items():
        lines = train(data, *legs)
        first, *later = (abs(got["loss"] / want["loss"] - 1) for got, want in zip(lines, alone, strict=True))
        norm = abs(lines[0]["grad_norm"] / alone[0]["grad_norm"] - 1)
        print(f"| {name} | {first:.0e} | {norm:.0e} | {max(later):.0e} |", flush=True)
        agree &= max(first, norm) <= 1e-4 and max(later) <= 1e-3
    sys.exit(not agree)


if __name__ == "__main__":
    main(*sys.argv[1:])
