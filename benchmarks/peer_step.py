"""Times transformers' training step on a CPU, for side_by_side.py. It is bare: no loader, logging or saving."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Iterator
from itertools import count, repeat
from pathlib import Path
from typing import Any

import torch
from common import show
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import CHAT_MODEL, CHAT_TOKENS, DOCUMENT, SHAPES, Shape, model_config

UNTRAINED = -100
Batches = Iterator[tuple[dict[str, Tensor], int]]
"""The model's arguments, and how many real tokens they hold."""


def pretraining(workload: str, shape: Shape, variant: str) -> tuple[Any, Batches]:
    config = AutoConfig.for_model(**model_config(workload, shape, for_peer=True))
    options = {"experts_implementation": "grouped_mm"} if workload == "moe" else {}
    model = AutoModelForCausalLM.from_config(config, **options)
    if variant == "compiled":
        model.compile()
    size = (shape.rows, shape.length)
    if workload == "packed":  # a row for each document is the peer's best case: no padding and no mask
        size = (shape.rows * shape.length // DOCUMENT, DOCUMENT)
    ids = torch.randint(shape.vocabulary, size)
    return model, repeat(({"input_ids": ids, "labels": ids}, ids.numel()))


def tokenized(tokenizer: Any, messages: list[dict[str, str]]) -> tuple[Tensor, Tensor]:
    """A dialogue's tokens, and labels at the assistant's."""

    def encode(turns: int, prompt: bool = False) -> list[int]:
        text = tokenizer.apply_chat_template(messages[:turns], tokenize=False, add_generation_prompt=prompt)
        return tokenizer.encode(text, add_special_tokens=False)

    ids = torch.tensor(encode(len(messages)))
    labels = torch.full_like(ids, UNTRAINED)
    for turn, message in enumerate(messages):
        if turn and message["role"] == "assistant":
            reply = slice(len(encode(turn, prompt=True)), len(encode(turn + 1)))
            labels[reply] = ids[reply]
    return ids, labels


def chat_batches(data: Path, variant: str) -> Batches:
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    lines = [line for line in data.read_text(encoding="utf-8").split("\n") if line.strip()]
    draw = random.Random(0)
    all_ids: list[Tensor] = []
    all_labels: list[Tensor] = []
    for _ in count():
        ids, labels = tokenized(tokenizer, json.loads(draw.choice(lines))["messages"])
        tokens = sum(map(len, all_ids))
        if tokens and tokens + len(ids) > CHAT_TOKENS:
            yield collated(all_ids, all_labels, variant), tokens
            all_ids, all_labels = [], []
        all_ids.append(ids[:CHAT_TOKENS])
        all_labels.append(labels[:CHAT_TOKENS])


def collated(ids: list[Tensor], labels: list[Tensor], variant: str) -> dict[str, Tensor]:
    if variant == "packed":
        positions = [torch.arange(len(dialogue)) for dialogue in ids]
        parts = {"input_ids": ids, "labels": labels, "position_ids": positions}
        return {name: torch.cat(tensors)[None] for name, tensors in parts.items()}
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=UNTRAINED),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
    }


def tokens_per_second(model: Any, batches: Batches, steps: int, bf16: bool) -> float:
    """Of the median step, after one that may compile."""
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    rates = []
    for _ in range(1 + steps):
        batch, tokens = next(batches)
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rates.append(tokens / (time.perf_counter() - started))
    return statistics.median(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("workload", "variant", "shape", "precision", "steps", "data"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    if arguments.workload == "chat":
        model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
        batches = chat_batches(Path(arguments.data), arguments.variant)
    else:
        model, batches = pretraining(arguments.workload, SHAPES[arguments.shape], arguments.variant)
    show(tokens_per_s=tokens_per_second(model, batches, int(arguments.steps), arguments.precision == "bf16"))


if __name__ == "__main__":
    main()
