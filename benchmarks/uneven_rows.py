"""Whether memory stays flat on a CPU over 500 steps whose rows all differ in length.

python benchmarks/uneven_rows.py [fp32|bf16]

Some libraries keep a kernel for each shape that they have met, and a heap can fill with holes.
"""

import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
from common import show, write_config, write_ids

import treadle
from treadle.batch import Batch

STEPS = 500
SHORTEST = 100
CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": SHORTEST + STEPS,
}


class Uneven(treadle.Stream):
    """Cuts each step's row to a length of its own, and notes the process's memory as it goes."""

    def __init__(self, whole: treadle.Stream) -> None:
        self.whole = whole
        self.lengths = random.Random(0).sample(range(SHORTEST, SHORTEST + STEPS), STEPS)
        self.resident_mb: dict[int, float] = {}

    def size(self, step: int) -> int:
        return self.whole.size(step)

    def rows(self, step: int, start: int, stop: int) -> Batch:
        self.resident_mb[step] = psutil.Process().memory_info().rss / 2**20
        batch = self.whole.rows(step, start, stop)
        names = ("tokens", "targets", "weights", "documents", "positions")
        return replace(batch, **{name: getattr(batch, name)[:, : self.lengths[step]] for name in names})


def main() -> None:
    precision = sys.argv[1] if len(sys.argv) > 1 else "fp32"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = treadle.build(
            "dense",
            init=str(write_config(folder / "model", CONFIG)),
            data=str(write_ids(folder / "ids.jsonl", 200, 2000, 512)),
            out=str(folder / "run"),
            steps=STEPS,
            seq_len=SHORTEST + STEPS,
            batch_rows=1,
            holdout=0,
            log_every=100,
            device="cpu",
            precision=precision,
        )
        stream = Uneven(job.stream)
        treadle.train(replace(job, stream=stream))
    show(**{f"mb_at_step_{step + 1}": stream.resident_mb[step] for step in (49, 249, STEPS - 1)})


if __name__ == "__main__":
    main()
