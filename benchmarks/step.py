"""A training step of treadle against one of transformers, on the same work, in turns.

python benchmarks/step.py dense|moe|packed [--shape small|wide] [--rounds N]

`speed` above 1 and `memory` below 1 are in treadle's favour. The peer's step is bare: no loader, logging or saving.
`packed` trains on short documents that must not see each other. The fastest device present is used.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from common import python, show, train, write_config, write_ids

# Width, layers, query heads, key heads, vocabulary, rows, row length, experts.
SHAPES = {"small": (256, 4, 4, 4, 8192, 8, 512, 64), "wide": (384, 3, 6, 2, 4096, 8, 256, 32)}
DOCUMENT = 80
STEPS = 8


def configs(workload: str, shape: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ours, and the nearest that transformers has."""
    width, layers, heads, groups, vocab, _, length, experts = SHAPES[shape]
    both = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": vocab}
    both |= {"num_attention_heads": heads, "num_key_value_heads": groups}
    if workload != "moe":
        llama = both | {"model_type": "llama", "intermediate_size": 3 * width, "max_position_embeddings": length}
        return llama, llama
    both |= {"num_experts": experts, "num_experts_per_tok": 4, "moe_intermediate_size": width // 2}
    both |= {"shared_expert_intermediate_size": width}
    return both | {"model_type": "grug_moe", "gated_norm_rank": 16}, both | {"model_type": "qwen2_moe"}


def peer(workload: str, shape: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from treadle.ops.device import peak_memory_mb

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    vocab, rows, length = SHAPES[shape][4:7]
    options = {"experts_implementation": "grouped_mm"} if workload == "moe" else {}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**configs(workload, shape)[1]), **options).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    # For documents of one length, a row for each is the peer's best case: no padding and no mask.
    size = (rows * length // DOCUMENT, DOCUMENT) if workload == "packed" else (rows, length)
    ids, seconds = torch.randint(vocab, size, device=device), []
    for _ in range(STEPS):
        started = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - started)
    show(tokens_per_s=ids.numel() / statistics.median(seconds[2:]), peak_memory_mb=peak_memory_mb(device))


def ours(workload: str, shape: str, folder: Path) -> dict[str, Any]:
    vocab, rows, length = SHAPES[shape][4:7]
    document = DOCUMENT if workload == "packed" else 4 * length
    data = write_ids(folder / "ids.jsonl", 2 * STEPS * rows * length // document, document, vocab)
    flags = ["--init", write_config(folder / "model", configs(workload, shape)[0]), "--data", data, "--holdout", 0]
    flags += ["--seq-len", length, "--batch-rows", rows, "--steps", STEPS, "--optim.name", "adamw", "--optim.lr", 1e-5]
    return train(
        folder, "moe" if workload == "moe" else "dense", *flags, *["--isolate-documents"] * (workload == "packed")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["dense", "moe", "packed"])
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="store_true", help="time only the peer, in this process")
    arguments = parser.parse_args()
    if arguments.peer:
        return peer(arguments.workload, arguments.shape)
    ratios = []
    for _ in range(arguments.rounds):
        theirs = json.loads(python(__file__, arguments.workload, "--shape", arguments.shape, "--peer").output)
        with tempfile.TemporaryDirectory() as folder:
            summary = ours(arguments.workload, arguments.shape, Path(folder))
        ratios.append([summary[key] / theirs[key] for key in ("tokens_per_s", "peak_memory_mb")])
    speed, memory = map(statistics.median, zip(*ratios, strict=True))
    show(workload=arguments.workload, shape=arguments.shape, speed=speed, memory=memory)


if __name__ == "__main__":
    main()
