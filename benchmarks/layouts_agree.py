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
    """The training lines of one run, started or resumed with each leg's flags in turn."""
    with tempfile.TemporaryDirectory() as out:
        for flags in legs:
            words = ["train", "moe-laptop", "--data", data, "--out", out, *f"--steps 8 --log-every 1 {flags}".split()]
            done = subprocess.run([sys.executable, "-m", "treadle", *words], capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
        return [line for line in read_metrics(Path(out)) if "loss" in line]


def main(data: str) -> None:
    cases = {f"`{flags}`": [flags] for flags in LAYOUTS}
    cases["Changed at three stops"] = CHANGING
    alone = train(data, "")
    agree = True
    print("| Layout | First loss | First gradient norm | Later losses |\n|---|---|---|---|")
    for name, legs in cases.items():
        lines = train(data, *legs)
        loss_errors = [abs(got["loss"] / want["loss"] - 1) for got, want in zip(lines, alone, strict=True)]
        first_error = loss_errors[0]
        later_error = max(loss_errors[1:])
        norm_error = abs(lines[0]["grad_norm"] / alone[0]["grad_norm"] - 1)
        print(f"| {name} | {first_error:.0e} | {norm_error:.0e} | {later_error:.0e} |", flush=True)
        within_limits = max(first_error, norm_error) <= 1e-4 and later_error <= 1e-3
        agree = agree and within_limits
    sys.exit(0 if agree else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
