"""Steps of `treadle train` against those of transformers or TRL on a CPU: the same work and precision, in turns.

python benchmarks/side_by_side.py dense|moe|packed [--shape 256|384|1024] [--precision fp32|bf16] [--rounds N]
python benchmarks/side_by_side.py chat --data DIALOGUES.jsonl
python benchmarks/side_by_side.py dpo|grpo --data RECORDS.jsonl [--model MODEL]

`speed` is against the peer's fastest variant, and `memory` (peak resident) against its first. Each is the median over
the rounds. `packed` trains on short documents that must not see each other. `chat` fine-tunes SmolLM2-135M-Instruct on
a file of {"messages": [...]} records.

`dpo` and `grpo` need trl, and tune the same model in fp32 on the file's first records. A `dpo` step has 8 records of
{"prompt", "chosen", "rejected"} texts. A `grpo` step has 4 of {"prompt", "answer"}, draws 8 completions of up to 24
tokens for each, and rewards the right number, with no KL penalty. TRL's time is its median step after the first.
treadle's is its mean step, with the first step and the reference model's pass counted.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from common import python, show, train, write_config, write_ids
from workloads import CHAT_MODEL, CHAT_TOKENS, DOCUMENT, GROUP_SIZE, MAX_TOKENS, RECORDS_A_STEP, SHAPES, model_config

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


def one_round_beside_trl(arguments: argparse.Namespace) -> dict[str, float]:
    steps = 1 + arguments.steps
    batch_size = RECORDS_A_STEP[arguments.workload]
    model = arguments.model or CHAT_MODEL
    with arguments.data.open(encoding="utf-8-sig") as file:
        lines = [line for line in file if line.strip()][: steps * batch_size]
    if len(lines) < steps * batch_size:
        raise SystemExit(f"{arguments.data} has {len(lines)} records, and {steps} steps need {steps * batch_size}.")

    words: list[object] = ["dpo"]
    if arguments.workload == "grpo":
        words = ["rl", "--reward", "number", "--group-size", GROUP_SIZE, "--max-tokens", MAX_TOKENS]
    words += ["--init", model, "--steps", steps, "--batch-rows", batch_size, "--holdout", 0]
    words += ["--optim.lr", 1e-5, "--precision", "fp32", "--device", "cpu"]
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer to the Hub
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "records.jsonl")
        data.write_text("".join(lines), encoding="utf-8")
        theirs = python(Path(__file__).with_name("peer_post_training.py"), arguments.workload, model, data, steps)
        summary = train(Path(folder), *words, "--data", data)
    peer_seconds = json.loads(theirs.output.splitlines()[-1])["step_seconds"]
    seconds = summary["train_seconds"] / steps
    memory = summary["peak_memory_mb"] / theirs.peak_memory_mb
    return {"speed": peer_seconds / seconds, "memory": memory, "step_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=[*VARIANTS, *RECORDS_A_STEP])
    parser.add_argument("--shape", choices=SHAPES, default="256", help="the width, for dense, moe and packed")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--data", type=Path, help="for chat, dpo and grpo")
    parser.add_argument("--model", help=f"for dpo and grpo, in place of {CHAT_MODEL}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed in each round")
    arguments = parser.parse_args()
    beside_trl = arguments.workload in RECORDS_A_STEP
    if (beside_trl or arguments.workload == "chat") != (arguments.data is not None):
        parser.error("chat, dpo and grpo need --data, and the other workloads make their own.")
    if beside_trl and arguments.precision != "fp32":
        parser.error("dpo and grpo are compared in fp32.")
    if arguments.model and not beside_trl:
        parser.error("--model is for dpo and grpo.")
    measure = one_round_beside_trl if beside_trl else one_round
    rounds = [measure(arguments) for _ in range(arguments.rounds)]
    medians = {name: statistics.median(figures[name] for figures in rounds) for name in rounds[0]}
    show(workload=arguments.workload, precision=arguments.precision, **medians)


if __name__ == "__main__":
    main()
