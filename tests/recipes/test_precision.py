"""The precision in which a CPU trains: chosen from the processor and the width, recorded, and kept on resume."""

import json

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import treadle
from treadle.ops.cpu import processor
from treadle.settings.migration import upgrade_file

from support import chat, job
from support.processors import pretend


@pytest.fixture(autouse=True)
def wide_from_64(monkeypatch):
    monkeypatch.setattr(processor, "BF16_MIN_WIDTH", 64)


@pytest.mark.parametrize(
    ("name", "changes", "precision"),
    [
        ("amd-bf16", {}, "bf16"),
        ("amd-bf16", {"model.depth": 1}, "fp32"),
        ("amd-bf16", {"precision": "fp32"}, "fp32"),
        ("amd-bf16", {"cpu_precision": upgrade_file({"recipe": "quick"}, 1)["cpu_precision"]}, "fp32"),
        ("amd", {}, "fp32"),
        ("amd", {"precision": "bf16"}, "bf16"),
    ],
)
def test_bf16_is_the_default_where_it_is_faster(name, changes, precision, monkeypatch):
    pretend(monkeypatch, name)
    settings = job("quick", **{"device": "cpu", "model.depth": 2, **changes}).settings
    assert (settings.precision or "fp32") == settings.cpu_precision == precision


@pytest.mark.parametrize(("width", "precision"), [(32, "fp32"), (64, "bf16")])
def test_a_base_in_4_bits_has_the_width_of_its_matrices(width, precision, monkeypatch, tmp_path):
    pretend(monkeypatch, "amd-bf16")
    base = chat.write_decoder(tmp_path / "base", hidden_size=width)
    changes = {"init": base, "data": chat.write_dialogues(tmp_path), "quantize": "nf4", "adapter.rank": 2}
    assert job("chat", **changes).settings.cpu_precision == precision


@pytest.mark.parametrize(("name", "precision"), [("amd-bf16", "bf16"), ("amd", "fp32")])
def test_a_resume_keeps_the_precision_and_every_bit(name, precision, monkeypatch, tmp_path, capsys):
    data = tmp_path / "text.txt"
    data.write_text(" ".join(str(number**2) for number in range(3000)))
    flags = {"data": str(data), "device": "cpu", "tokenizer": "bytes", "steps": 4, "model.depth": 2, "seq_len": 16}
    pretend(monkeypatch, name)
    treadle.train("quick", out=str(tmp_path / "whole"), **flags)
    treadle.train("quick", out=str(tmp_path / "cut"), stop_after=2, **flags)
    capsys.readouterr()

    monkeypatch.setattr(processor, "gains_from_bf16", lambda width: precision != "bf16")  # a new run would differ
    treadle.train("quick", out=str(tmp_path / "cut"), **flags)
    assert f"Kernels: {precision}" in capsys.readouterr().err
    assert f'"precision": "{precision}"' in json.dumps(json.loads((tmp_path / "cut/record.json").read_text()))
    weights = [load_file(tmp_path / run / "model/model.safetensors") for run in ("whole", "cut")]
    assert_close(*weights, rtol=0, atol=0)
