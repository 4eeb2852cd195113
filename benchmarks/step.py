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
from typing import Any, NamedTuple

from common import python, show, train, write_config, write_ids


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    rows: int
    length: int
    experts: int


SHAPES = {
    "small": Shape(width=256, layers=4, heads=4, kv_heads=4, vocab=8192, rows=8, length=512, experts=64),
    "wide": Shape(width=384, layers=3, heads=6, kv_heads=2, vocab=4096, rows=8, length=256, experts=32),
}
DOCUMENT = 80
STEPS = 8


def configs(workload: str, shape: Shape) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ours, and the nearest that transformers has."""
    both = {"hidden_size": shape.width, "num_hidden_layers": shape.layers, "vocab_size": shape.vocab}
    both |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    if workload != "moe":
        both |= {"model_type": "llama", "intermediate_size": 3 * shape.width, "max_position_embeddings": shape.length}
        return both, both
    both |= {"num_experts": shape.experts, "num_experts_per_tok": 4, "moe_intermediate_size": shape.width // 2}
    both |= {"shared_expert_intermediate_size": shape.width}
    return both | {"model_type": "grug_moe", "gated_norm_rank": 16}, both | {"model_type": "qwen2_moe"}


def peer(workload: str, shape: Shape) -> None:
    # Imported here, so that the parent process stays small: a child's peak memory can include its parent's.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from treadle.ops.device import peak_memory_mb

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _, config = configs(workload, shape)
    options = {"experts_implementation": "grouped_mm"} if workload == "moe" else {}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), **options).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    size = (shape.rows, shape.length)
    if workload == "packed":
        # For documents of one length, a row for each is the peer's best case: no padding and no mask.
        size = (shape.rows * shape.length // DOCUMENT, DOCUMENT)
    ids = torch.randint(shape.vocab, size, device=device)
    seconds = []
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


def ours(workload: str, shape: Shape, folder: Path) -> dict[str, Any]:
    document_length = DOCUMENT if workload == "packed" else 4 * shape.length
    documents = 2 * STEPS * shape.rows * shape.length // document_length
    data = write_ids(folder / "ids.jsonl", documents, document_length, shape.vocab)
    config, _ = configs(workload, shape)
    flags = ["--init", write_config(folder / "model", config), "--data", data, "--holdout", 0]
    flags += ["--seq-len", shape.length, "--batch-rows", shape.rows, "--steps", STEPS]
    flags += ["--optim.name", "adamw", "--optim.lr", 1e-5]
    if workload == "packed":
        flags.append("--isolate-documents")
    recipe = "moe" if workload == "moe" else "dense"
    return train(folder, recipe, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["dense", "moe", "packed"])
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="store_true", help="time only the peer, in this process")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    if arguments.peer:
        peer(arguments.workload, shape)
        return
    speed_ratios = []
    memory_ratios = []
    for _ in range(arguments.rounds):
        theirs = json.loads(python(__file__, arguments.workload, "--shape", arguments.shape, "--peer").output)
        with tempfile.TemporaryDirectory() as folder:
            summary = ours(arguments.workload, shape, Path(folder))
        speed_ratios.append(summary["tokens_per_s"] / theirs["tokens_per_s"])
        memory_ratios.append(summary["peak_memory_mb"] / theirs["peak_memory_mb"])
    speed = statistics.median(speed_ratios)
    memory = statistics.median(memory_ratios)
    show(workload=arguments.workload, shape=arguments.shape, speed=speed, memory=memory)


if __name__ == "__main__":
    main()
