"""A writer's step with each context read once, against one that runs each item whole, on the same groups in turns.

python benchmarks/shared_context.py [--init MODEL --data FILE] [--steps N]

Both are full steps, with the update and with the fast operators. Without --init the reader is a small random Llama.
Without --data the groups are random, with four fields that together are as long as their context.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from common import show, write_config

from treadle.models.base import Output
from treadle.models.writer.model import Writer
from treadle.recipes import building
from treadle.recipes.load_settings import load_settings
from treadle.step import Trainer

LLAMA = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 4, "vocab_size": 4096}


class Seconds(NamedTuple):
    wall: float
    cpu: float


def timed(trainer: Trainer, step: int) -> Seconds:
    wall = time.perf_counter()
    cpu = time.process_time()
    trainer.step(step)
    return Seconds(time.perf_counter() - wall, time.process_time() - cpu)


def total(times: list[Seconds]) -> Seconds:
    return Seconds(sum(seconds.wall for seconds in times), sum(seconds.cpu for seconds in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--init")
    parser.add_argument("--data", nargs="*", default=[])
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        init = arguments.init or str(write_config(Path(scratch) / "reader", LLAMA))
        shape = {"seq_len": arguments.seq_len, "batch_rows": 1, "steps": arguments.steps + 1, "recompute": "none"}
        trainer = Trainer(building.build(load_settings("writer", {"init": init, "data": arguments.data, **shape})))
    model = trainer.job.model
    assert isinstance(model, Writer)
    shared = []
    whole = []
    trainer.step(arguments.steps)  # warming up
    for step in range(arguments.steps):
        shared.append(timed(trainer, step))
        with patch.object(model, "forward", lambda batch: Output(model.whole(batch))):
            whole.append(timed(trainer, step))
    show(
        speed=total(whole).wall / total(shared).wall,
        speed_by_cpu_time=total(whole).cpu / total(shared).cpu,
        each_step=[round(slow.cpu / fast.cpu, 2) for fast, slow in zip(shared, whole, strict=True)],
        cpu_seconds=total(shared).cpu / arguments.steps,
    )


if __name__ == "__main__":
    main()
