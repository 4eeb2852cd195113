"""A program that uses treadle gets its process back as it was."""

import torch

import treadle
from treadle.ops.cpu import allocator


def test_only_a_run_changes_the_allocator_and_it_leaves_no_trace(tmp_path, monkeypatch):
    options = {}

    class Libc:
        mallopt = options.__setitem__
        malloc_trim = staticmethod(lambda pad: None)

    monkeypatch.setattr(allocator, "ctypes", type("ctypes", (), {"CDLL": lambda name: Libc}))
    data = tmp_path / "text.txt"
    data.write_text(" ".join(map(str, range(2000))))
    generator_state = torch.get_rng_state()
    flags = {"tokenizer": "bytes", "steps": 1, "model.depth": 1, "model.dropout": 0.1, "device": "cpu"}
    treadle.train("quick", data=str(data), out=str(tmp_path / "run"), **flags)
    assert options == allocator._USUAL
    assert torch.equal(torch.get_rng_state(), generator_state)

    options.clear()
    treadle.load(tmp_path / "run", device="cpu").generate("1 2", max_tokens=2)
    assert not options
