"""The peak memory that `treadle plan` predicts, over what `treadle train` then measures. Fails beyond 20%.

python benchmarks/planned_memory.py [CASE...]
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import library_text, python, show, train, write_config, write_ids

from treadle.models.parameters import dense_shapes
from treadle.models.registry import open_model
from treadle.models.weights import write_weights

LLAMA = {"model_type": "llama", "hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8}
LLAMA |= {"num_key_value_heads": 2, "intermediate_size": 1536, "vocab_size": 32000, "max_position_embeddings": 2048}
BILLION = LLAMA | {"hidden_size": 2048, "num_hidden_layers": 22, "num_attention_heads": 32}
BILLION |= {"num_key_value_heads": 4, "intermediate_size": 5632}

CASES = {
    "quick": "quick --data TEXT",
    "quick-8": "quick --data TEXT --model.depth 8 --batch-rows 4",
    "dense-small": "dense-small --data TEXT --tokenizer bytes --model.vocab-size 50304 --batch-rows 1",
    "dense-whole-batch": "dense-smoke --data TEXT --tokenizer bytes --batch-rows 64 --micro-rows 64",
    "llama": "dense --init LLAMA --data TEXT --tokenizer bytes --seq-len 1024 --batch-rows 1 --ema 0.9",
    "moe-laptop": "moe-laptop --data TEXT",
    "moe-64": "moe-laptop --data TEXT --model.num-experts 64 --model.hidden-size 256 --batch-rows 8",
    "encoder-laptop": "encoder-laptop --data TEXT",
    "nf4-1b": "chat --init BILLION --data IDS --tokenizer bytes --holdout 0 --seq-len 256 --batch-rows 1 "
    "--steps 2 --sample-replies 0 --adapter.rank 16 --quantize nf4",
}


def write_random_model(folder: Path, config: dict[str, Any]) -> Path:
    """In bf16, a tensor at a time."""
    shapes = dense_shapes(open_model(write_config(folder, config)).model)
    weights = {name: partial(_random_tensor, shape) for name, shape in shapes.items()}
    write_weights(folder, weights)
    return folder


def _random_tensor(shape: torch.Size) -> torch.Tensor:
    return torch.empty(shape).uniform_(-0.03, 0.03).bfloat16()


def main() -> None:
    ratios = []
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "text.txt").write_text(library_text(300_000), encoding="utf-8")
            files = {"TEXT": folder / "text.txt", "LLAMA": write_config(folder / "llama", LLAMA)}
            flags = f"{CASES[name]} --steps 3 --eval-rows 2 --device cpu"
            if "BILLION" in CASES[name]:
                files["BILLION"] = write_random_model(folder / "billion", BILLION)
                files["IDS"] = write_ids(folder / "ids.jsonl", documents=4, length=256, vocab_size=256)
                flags = f"{CASES[name]} --device cpu"
            words = [files.get(word, word) for word in flags.split()]
            measured = train(folder, *words)
            planned = json.loads(python("-m", "treadle", "plan", *words, "--json").output)
        ratios.append(planned["peak_memory_mb"] / measured["peak_memory_mb"])
        figures = {"planned_mb": round(planned["peak_memory_mb"]), "measured_mb": round(measured["peak_memory_mb"])}
        parts = {use: round(size / 2**20) for use, size in planned["memory_bytes"].items() if size}
        show(case=name, parameters=planned["parameters"], **figures, ratio=ratios[-1], parts=parts)
    if any(abs(ratio - 1) > 0.2 for ratio in ratios):
        sys.exit(1)


if __name__ == "__main__":
    main()
