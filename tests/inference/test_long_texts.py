"""`score` reads a text that is longer than the context in windows, each of which transformers can check."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from treadle.cli import score
from treadle.inference import decoder

from support import chat, run, write_jsonl

WINDOW = 8
MODELS = {
    "gpt2": lambda folder: chat.write_decoder(folder, chat.GPT2, n_positions=WINDOW),
    "llama": lambda folder: chat.write_decoder(folder, max_position_embeddings=WINDOW),
    "mamba": lambda folder: chat.write_foreign(folder, "mamba", hidden_size=16, num_hidden_layers=1, state_size=4),
}


def in_windows(model, ids):
    """Tokens 1 to 8 see all before them, 9 to 12 see those from token 4 on, 13 to 16 those from token 8 on, ..."""
    half = WINDOW // 2
    logprobs = []
    for index in range(1, len(ids)):
        start = max(0, ((index - 1) // half - 1) * half)
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([ids[start:index]])).logits[0, -1]
        logprobs.append(float(logits.log_softmax(-1)[ids[index]]))
    return logprobs


@pytest.mark.parametrize("kind", MODELS)
def test_each_token_is_scored_once_with_at_least_half_a_window_before_it(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "WINDOW_WITHOUT_CONTEXT", WINDOW)  # Mamba states no context length
    monkeypatch.setattr(score, "VALUES_AT_ONCE", 5)
    folder = MODELS[kind](tmp_path / "model")
    draw = random.Random(0)
    texts = [draw.choices(range(20, 300), k=length) for length in (22, 1, 9, 10, 2, 13)]
    data = write_jsonl(tmp_path / "ids.jsonl", ({"input_ids": ids} for ids in texts))
    lines = run("score", folder, "--data", data).out.splitlines()
    theirs = AutoModelForCausalLM.from_pretrained(folder).eval()
    for line, ids in zip(lines, texts, strict=True):
        assert json.loads(line)["logprobs"] == pytest.approx(in_windows(theirs, ids), abs=1e-4)
