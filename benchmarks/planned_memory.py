"""The peak memory that `treadle plan` predicts, over what `treadle train` then measures. Fails beyond 20%.

python benchmarks/planned_memory.py [CASE...]
"""

import json
import sys
import tempfile
from pathlib import Path

from common import library_text, python, show, train, write_config

LLAMA = {"model_type": "llama", "hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8}
LLAMA |= {"num_key_value_heads": 2, "intermediate_size": 1536, "vocab_size": 32000, "max_position_embeddings": 2048}

CASES = {
    "quick": "quick --data TEXT",
    "quick-8": "quick --data TEXT --model.depth 8 --batch-rows 4",
    "dense-small": "dense-small --data TEXT --tokenizer bytes --model.vocab-size 50304 --batch-rows 1",
    "dense-whole-batch": "dense-smoke --data TEXT --tokenizer bytes --batch-rows 64 --micro-rows 64",
    "llama": "dense --init LLAMA --data TEXT --tokenizer bytes --seq-len 1024 --batch-rows 1 --ema 0.9",
    "moe-laptop": "moe-laptop --data TEXT",
    "moe-64": "moe-laptop --data TEXT --model.num-experts 64 --model.hidden-size 256 --batch-rows 8",
    "encoder-laptop": "encoder-laptop --data TEXT",
}


def main() -> None:
    ratios = []
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "text.txt").write_text(library_text(300_000), encoding="utf-8")
            files = {"TEXT": folder / "text.txt", "LLAMA": write_config(folder / "llama", LLAMA)}
            words = [files.get(word, word) for word in f"{CASES[name]} --steps 3 --eval-rows 2 --device cpu".split()]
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
