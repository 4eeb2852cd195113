"""An export in fewer bits says how far that moved the model."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from treadle.run.probing import PROBE, PROBE_TOKENS

from support import TESTS, chat, refused, run


def test_the_reported_change_is_the_one_that_transformers_sees(tmp_path):
    chat.write_decoder(tmp_path / "exact")
    said = run("export", tmp_path / "exact", "--out", tmp_path / "rounded", "--dtype", "bfloat16").err
    ids = AutoTokenizer.from_pretrained(tmp_path / "exact")(PROBE, add_special_tokens=False, return_tensors="pt")
    logprobs = []
    for name in ("exact", "rounded"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
        logprobs.append(model(ids.input_ids[:, :PROBE_TOKENS]).logits.detach().log_softmax(-1))
    before, after = logprobs
    change = float((before.exp() * (after - before).abs()).sum(-1).mean())
    assert float(re.search(r"by (\S+) on average", said)[1]) == pytest.approx(change, rel=0.06)
    assert "Rounding" not in run("export", tmp_path / "rounded", "--out", tmp_path / "same", "--dtype", "bfloat16").err


def test_every_kind_of_model_is_measured(tmp_path, monkeypatch):
    monkeypatch.chdir(TESTS / "release/0.1/stopped")
    for name in ("moe", "looped", "encoder", "classifier"):
        said = run("export", f"{name}/model", "--out", tmp_path / name, "--dtype", "float16").err
        assert "on a test sentence" in said, name


def test_a_weight_that_float16_cannot_hold_is_refused(tmp_path):
    chat.write_decoder(tmp_path / "exact")
    tensors = load_file(tmp_path / "exact/model.safetensors")
    tensors["model.norm.weight"][0] = 1e5
    save_file(tensors, tmp_path / "exact/model.safetensors")
    assert "too large for float16" in refused(
        "export", tmp_path / "exact", "--out", tmp_path / "o", "--dtype", "float16"
    )
    assert not (tmp_path / "o/model.safetensors").exists()
