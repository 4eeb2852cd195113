"""Peak memory of a rank, for a decoder of about 100M parameters under 1, 2 and 4 shards.

    python benchmarks/sharded_memory.py

Each rank takes one short row, so that what is measured is weights, gradients and optimizer state. A tiny model under
the same layout shows what a process costs by itself.
"""

import json
import subprocess
import sys

MODEL = "--model.vocab-size 8192 --model.hidden-size 768 --model.num-attention-heads 12 --model.num-hidden-layers 12"


def measure(shards: int, model: str) -> tuple[int, float]:
    flags = f"{model} --seq-len 32 --batch-rows {shards} --steps 2 --ranks {shards} --layout.shard {shards} --json"
    command = [sys.executable, "-m", "treadle", "bench", "dense-tiny", *flags.split()]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return result["parameters"], max(result["peak_memory_mb"])


def main() -> None:
    rows = []
    above_floor = {}
    for shards in (1, 2, 4):
        parameters, peak = measure(shards, MODEL)
        _, floor = measure(shards, "")
        above_floor[shards] = peak - floor
        ratio = above_floor[shards] / above_floor[1]
        rows.append(f"| {shards} | {peak:,.0f} | {above_floor[shards]:,.0f} | {ratio:.2f} |")
    print(f"{parameters:,} parameters\n")
    print("| Shards | Peak a rank, MB | Above a tiny model, MB | Against one process |", "|---|---|---|---|", sep="\n")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
