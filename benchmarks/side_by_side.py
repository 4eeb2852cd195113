"""Steps of `treadle train` against those of transformers on a CPU: the same work in the same precision, in turns.

python benchmarks/side_by_side.py dense|moe|packed [--shape 256|384|1024] [--precision fp32|bf16] [--rounds N]
python benchmarks/side_by_side.py chat --data DIALOGUES.jsonl

`speed` is against the peer's fastest variant, and `memory` (peak resident) against its first. Each is the median over
the rounds. `packed` trains on short documents that must not see each other. `chat` fine-tunes SmolLM2-135M-Instruct on
a file of {"messages": [...]} records.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from common import python, show, train, write_config, write_ids
from workloads import CHAT_MODEL, CHAT_TOKENS, DOCUMENT, SHAPES, model_config

VARIANTS = {
    "dense": ("eager", "compiled"),
    "packed": ("eager", "compiled"),
    "moe": ("eager",),
    "chat": ("padded", "packed"),
}


def peer(arguments: argparse.Namespace, variant: str) -> tuple[float, float]:
    """Tokens a second, and megabytes."""
    words = [arguments.workload, variant, arguments.shape, arguments.precision, arguments.steps, arguments.data]
    finished = python(Path(__file__).with_name("peer_step.py"), *words)
    return json.loads(finished.output.splitlines()[-1])["tokens_per_s"], finished.peak_memory_mb


def ours(arguments: argparse.Namespace, folder: Path) -> tuple[float, float]:
    flags = ["--steps", 1 + arguments.steps, "--precision", arguments.precision, "--device", "cpu", "--holdout", 0]
    flags += ["--optim.name", "adamw", "--optim.lr", 1e-5]
    if arguments.workload == "chat":
        flags += ["--init", CHAT_MODEL, "--data", arguments.data, "--seq-len", CHAT_TOKENS, "--batch-rows", 1]
    else:
        flags += pretraining_flags(arguments, folder)
    recipe = "dense" if arguments.workload == "packed" else arguments.workload
    summary = train(folder, recipe, *flags)
    return summary["tokens_per_s"], summary["peak_memory_mb"]


def pretraining_flags(arguments: argparse.Namespace, folder: Path) -> list[object]:
    shape = SHAPES[arguments.shape]
    packed = arguments.workload == "packed"
    document_length = DOCUMENT if packed else 4 * shape.length
    documents = 2 * (1 + arguments.steps) * shape.rows * shape.length // document_length
    data = write_ids(folder / "ids.jsonl", documents, document_length, shape.vocabulary)
    model = write_config(folder / "model", model_config(arguments.workload, shape, for_peer=False))
    flags: list[object] = ["--init", model, "--data", data, "--seq-len", shape.length, "--batch-rows", shape.rows]
    if packed:
        flags.append("--isolate-documents")
    return flags


def one_round(arguments: argparse.Namespace) -> dict[str, float]:
    peers = [peer(arguments, variant) for variant in VARIANTS[arguments.workload]]
    peer_rate = max(rate for rate, _ in peers)
    _, peer_memory = peers[0]
    with tempfile.TemporaryDirectory() as folder:
        rate, memory = ours(arguments, Path(folder))
    return {"speed": rate / peer_rate, "memory": memory / peer_memory, "tokens_per_s": rate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=VARIANTS)
    parser.add_argument("--shape", choices=SHAPES, default="256", help="by the model's width; not for chat")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--data", type=Path, help="the dialogues, for chat")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed in each round")
    arguments = parser.parse_args()
    if (arguments.workload == "chat") != (arguments.data is not None):
        parser.error("chat needs --data, and the other workloads make their own.")
    rounds = [one_round(arguments) for _ in range(arguments.rounds)]
    medians = {name: statistics.median(figures[name] for figures in rounds) for name in rounds[0]}
    show(workload=arguments.workload, precision=arguments.precision, **medians)


if __name__ == "__main__":
    main()
