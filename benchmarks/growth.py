"""Time and peak memory at ten times the size, as multiples of those at the first size.

python benchmarks/growth.py [data] [steps] [experts] [row]
"""

import sys
import tempfile
from pathlib import Path

from common import library_text, show, train, write_config, write_ids

SHAPE = {"vocab_size": 1024, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def data(folder: Path, scale: int) -> tuple[float, float]:
    """The whole command, most of which is tokenizing. The work grows tenfold."""
    (folder / "text.txt").write_text(library_text(2**22 * scale), encoding="utf-8")
    summary = train(folder, "quick", "--data", folder / "text.txt", "--steps", 5, "--eval-rows", 8)
    return summary["wall_seconds"], summary["peak_memory_mb"]


def steps(folder: Path, scale: int) -> tuple[float, float]:
    """The work grows tenfold."""
    ids = write_ids(folder / "ids.jsonl", 1000, 1000, 256)
    summary = train(folder, "dense-tiny", "--data", ids, "--batch-rows", 8, "--steps", 150 * scale, "--holdout", 0)
    return summary["train_seconds"], summary["peak_memory_mb"]


def experts(folder: Path, scale: int) -> tuple[float, float]:
    """A token's work stays the same, but the router's, the optimizer's and the weights' memory grow tenfold."""
    config = SHAPE | {"model_type": "grug_moe", "num_experts": 8 * scale, "num_experts_per_tok": 2}
    config |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128, "gated_norm_rank": 16}
    return _one_step(folder, "moe", config, 256, 16)


def row(folder: Path, scale: int) -> tuple[float, float]:
    """Documents of 100 tokens in a longer row. The work grows tenfold."""
    config = SHAPE | {"model_type": "llama", "intermediate_size": 384, "max_position_embeddings": 10**5}
    return _one_step(folder, "dense", config, 2000 * scale, 1)


def _one_step(folder: Path, recipe: str, config: dict, length: int, rows: int) -> tuple[float, float]:
    """The seconds of a median step, and the peak memory."""
    model = write_config(folder / "model", config)
    ids = write_ids(folder / "ids.jsonl", 2000, 100, 1024)
    flags = ["--init", model, "--data", ids]
    flags += ["--seq-len", length, "--batch-rows", rows, "--steps", 7, "--holdout", 0, "--optim.name", "adamw"]
    summary = train(folder, recipe, *flags, "--isolate-documents")
    return length * rows / summary["tokens_per_s"], summary["peak_memory_mb"]


CASES = {"data": data, "steps": steps, "experts": experts, "row": row}


def main() -> None:
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            small_seconds, small_memory = CASES[name](Path(small), 1)
            large_seconds, large_memory = CASES[name](Path(large), 10)
        show(tenfold=name, time=large_seconds / small_seconds, memory=large_memory / small_memory)


if __name__ == "__main__":
    main()
