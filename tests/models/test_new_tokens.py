"""--add-tokens, against transformers and PEFT."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
from treadle.data.tokens.tokenizer import Tokenizer

from support import TESTS, assert_identical, job, refused, run, weights
from support.chat import their_logprobs, tokenizer, write_decoder, write_foreign

DATA = TESTS / "inputs" / "chat_added_tokens.jsonl"
MARKERS = ["<|act|>", "<|done|>"]
SIZE = tokenizer().size
NEW = [SIZE, SIZE + 1]
IDS = [5, 30, NEW[0], 31, 32, NEW[1], 4]
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
BASES = {
    "untied": lambda folder: write_decoder(folder, tie_word_embeddings=False),
    "tied, with spare rows": lambda folder: write_decoder(folder, tie_word_embeddings=True, vocab_size=SIZE + 8),
    "wrapped": lambda folder: write_foreign(folder, "gpt_neox", **SMALL),
}


def words(base, out):
    how = ("--steps", 2, "--optim.lr", 0.01, "--optim.embed-lr", 0.01, "--sample-replies", 0, "--holdout", 0)
    return ("train", "chat", "--init", base, "--data", DATA, "--add-tokens", *MARKERS, "--out", out, *how)


@pytest.mark.parametrize(("kind", "rank"), [*((kind, 2) for kind in BASES), ("untied", None), ("wrapped", None)])
def test_new_tokens_are_trained_and_survive_export_merging_and_peft(kind, rank, tmp_path):
    base = BASES[kind](tmp_path / "base")
    run(*words(base, tmp_path / "run"), *(["--adapter.rank", rank] if rank else []))
    run("export", tmp_path / "run", "--out", tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").encode("".join(MARKERS))[1:] == NEW

    live = torch.tensor(treadle.load(tmp_path / "run" / "checkpoints" / "step-2").logprobs(IDS))
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    others = [torch.tensor(treadle.load(tmp_path / "run").logprobs(IDS)), their_logprobs(exported, IDS)]
    if rank:
        others.append(their_logprobs(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "model"), IDS))
    for other in others:
        torch.testing.assert_close(other, live, atol=1e-4, rtol=0)

    original = AutoModelForCausalLM.from_pretrained(base)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        for token, marker in zip(NEW, MARKERS, strict=True):
            start = getattr(original, layer)().weight[tokenizer().encode(marker)].mean(0)
            assert 1e-3 < (getattr(exported, layer)().weight[token] - start).abs().max() < 0.05


def test_each_marker_is_one_trained_id_and_a_stopped_run_goes_on(tmp_path):
    base = write_decoder(tmp_path / "base")
    rows = job("chat", init=base, data=DATA, add_tokens=MARKERS, holdout=0).stream.data
    batch = rows.take(torch.arange(len(rows)).numpy())
    for token, marker in zip(NEW, MARKERS, strict=True):
        assert batch.weights[batch.targets == token].sum() == DATA.read_text().count(marker)

    run(*words(base, tmp_path / "whole"), "--adapter.rank", 2)
    run(*words(base, tmp_path / "run"), "--adapter.rank", 2, "--stop-after", 1)
    run("train", "chat", "--out", tmp_path / "run")
    assert_identical(weights(tmp_path / "run"), weights(tmp_path / "whole"))
    shown = json.loads(run("data", "show", DATA, "--init", tmp_path / "run", "--json").out.splitlines()[0])
    assert set(MARKERS) <= set(shown["tokens"])
    assert treadle.load(tmp_path / "run").tokenizer.decode(NEW) == "".join(MARKERS)
    assert "Merge it first" in refused(*words(tmp_path / "run", tmp_path / "more"), "--add-tokens", "<|more|>")


def test_tokens_that_the_model_has_are_counted_and_are_ids_on_request(tmp_path):
    known = tokenizer()
    known.backend.add_special_tokens(MARKERS)
    base = write_decoder(tmp_path / "base", words=Tokenizer(known.backend, known.config, "tiny"))
    said = run(*words(base, tmp_path / "run")).err
    assert "already has <|act|> <|done|>" in said
    assert f"spells a special token {DATA.read_text().count('<|')} times" in said
    rows = job("chat", init=base, data=DATA, special_tokens="ids", holdout=0).stream.data
    batch = rows.take(torch.arange(len(rows)).numpy())
    assert batch.weights[batch.targets >= SIZE].sum() == DATA.read_text().count("<|")


@pytest.mark.parametrize(("text", "cause"), [("a", "an ordinary token"), (" ", "blank")])
def test_a_token_that_would_change_ordinary_text_is_refused(text, cause, tmp_path):
    assert cause in refused(*words(write_decoder(tmp_path / "base"), tmp_path / "run"), "--add-tokens", text)
