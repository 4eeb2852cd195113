"""The waits around training, each beside what bounds it.

python benchmarks/waiting.py [help] [start] [tokenize] [sample]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import library_text, python, show, train

from treadle.run.metrics import read_metrics

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(action: Callable[[], object], rounds: int = 3) -> float:
    taken = []
    for _ in range(rounds):
        started = time.perf_counter()
        action()
        taken.append(time.perf_counter() - started)
    return statistics.median(taken)


def help_time(_: Path) -> None:
    show(help_seconds=seconds(lambda: python("-m", "treadle", "--help"), 5))


def start(folder: Path) -> None:
    """With an empty cache, so learning the tokenizer and tokenizing a megabyte are part of it."""
    (folder / "text.txt").write_text(library_text(2**20), encoding="utf-8")
    waits = []
    shares = []
    for attempt in range(3):
        began = time.time()
        # Without the interpreter's exit, which a first step does not wait for either.
        subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
        imported = time.time()
        train(folder / str(attempt), "quick", "--data", folder / "text.txt")
        steps = [line for line in read_metrics(folder / str(attempt) / "run") if "loss" in line]
        import_seconds = imported - began
        first_step_seconds = steps[0]["time"] - imported
        waits.append(first_step_seconds - import_seconds)
        shares += [line["data_seconds"] / line["step_seconds"] for line in steps]
    show(first_step_after_import_torch=statistics.median(waits), share_waiting_for_data=statistics.median(shares))


def tokenize(folder: Path) -> None:
    from treadle.data.read.records import ReadOptions
    from treadle.data.tokens.store import write_store
    from treadle.data.tokens.tokenizer import Tokenizer

    text = library_text(2**23)
    (folder / "text.txt").write_text(text, encoding="utf-8")
    pieces = [text[start : start + 8192] for start in range(0, len(text), 8192)]
    tokenizer = Tokenizer.learn(pieces[:128], 8192)
    options = ReadOptions(kinds=("text",), pieces=True)
    library = seconds(lambda: tokenizer.backend.encode_batch_fast(pieces))
    ours = seconds(lambda: write_store(folder, [str(folder / "text.txt")], tokenizer, options))
    show(share_of_tokenizer_rate=library / ours, megabytes_per_s=len(text) / ours / 2**20)


def sample(_: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    import treadle

    ours = treadle.load(CHAT_MODEL)
    theirs = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    theirs.to(ours.device)
    prompt = ours.tokenizer.encode("A loom weaves cloth. Its main parts are")
    count = 64
    assert len(list(ours.generate_ids(prompt, max_tokens=count, temperature=0))) == count
    ids = torch.tensor([prompt], device=ours.device)
    peer = seconds(lambda: theirs.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False))
    taken = seconds(lambda: list(ours.generate_ids(prompt, max_tokens=count, temperature=0)))
    show(sample_speed=peer / taken, tokens_per_s=count / taken)


if __name__ == "__main__":
    parts = {"help": help_time, "start": start, "tokenize": tokenize, "sample": sample}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
