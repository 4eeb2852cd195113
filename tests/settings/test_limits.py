"""Numbers far beyond real use are refused at once, and the limits on memory count before training."""

import json

import pytest

from treadle.ops.cpu import memory_limits

from support import chat, refused, story


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("train quick --model.depth 100000", "1,024 layers"),
        ("train dense --model.num-hidden-layers 1025", "1,024 layers"),
        ("train moe --model.num-experts 1000000000", "16,384 experts"),
        ("train encoder --model.hidden-size 1000000000000", "1,048,576 values"),
        ("train dense --model.vocab-size 4000000000", "16,777,216 tokens"),
        ("train dense --steps 10000000000000", "1,000,000,000,000 steps"),
        ("train chat --epochs 1e99", "1,000,000 epochs"),
        ("train quick --tokens 1e99", "1,000,000,000,000,000,000 tokens"),
        ("train writer --batch-rows 100000000", "1,048,576 rows"),
        ("train dpo --seq-len 100000000", "16,777,216 tokens"),
        ("train grpo --group-size 100000", "16,384 completions"),
        ("train chat --loops 2 100000", "1,024 loops"),
        ("train quick --ranks 1000000", "65,536 ranks"),
        ("train quick --log-every 1000000000000000000000000", "whole numbers up to"),
        ("sample model --samples 1000000000", "16,384 completions"),
        ("score model --data a.txt --loops 1000000000", "1,024 loops"),
    ],
)
def test_a_flag(words, limit):
    assert limit in refused(*words.split())


@pytest.mark.parametrize(
    "change",
    [
        {"num_hidden_layers": 10**9},
        {"model_type": "gpt2", "n_layer": 10**9},
        {"model_type": "mixtral", "num_local_experts": 10**9},
        {"model_type": "gemma3", "text_config": {"num_hidden_layers": 1e9}},
        {"vocab_size": 10**9},
    ],
)
def test_a_models_config(change, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(chat.LLAMA | change))
    message = refused("sample", tmp_path)
    assert "config.json: " in message and "is 1,000,000,000, and treadle takes at most" in message


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1048576"}),
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": "1048576"}),
        ("5:cpu:/\n4:memory:/docker/one\n0::/", {"memory/memory.limit_in_bytes": "1048576"}),
    ],
)
def test_a_control_groups_memory_counts_before_training(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership, "story.txt": story()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n", encoding="utf-8")
    monkeypatch.setattr(memory_limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory_limits, "MEMBERSHIP", tmp_path / "membership")
    assert memory_limits.host_memory(local_ranks=2) == 2**19
    words = ["train", "dense-tiny", "--data", tmp_path / "story.txt", "--out", tmp_path / "run"]
    assert "This run needs" in refused(*words, "--model.hidden-size", 128)


def test_a_batch_that_could_not_even_be_read_is_refused(tmp_path):
    (tmp_path / "story.txt").write_text(story(), encoding="utf-8")
    words = ["train", "dense-tiny", "--data", tmp_path / "story.txt", "--out", tmp_path / "run"]
    assert "just to be read" in refused(*words, "--batch-schedule", 1, 10**12, "--steps", 2)
