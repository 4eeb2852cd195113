import re
import shlex

import pytest

from support import logged, run, story
from support.chat import write_decoder, write_dialogues


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def commands(said):
    return [shlex.split(line)[1:] for line in said.splitlines() if line.startswith("  treadle ")]


def test_a_lora_run_says_what_it_trains_and_how_to_go_on(tmp_path):
    data = write_dialogues(tmp_path, 12)
    how = ("--adapter.rank", 4, "--adapter.targets", "q_proj", "--steps", 2, "--seq-len", 128, "--batch-rows", 2)
    how += ("--schedule.warmup-steps", 0, "--sample-replies", 0, "--stop-after", 1)
    said = run("train", "chat", "--init", write_decoder(tmp_path / "base"), "--data", data, *how).err
    assert f"LoRA of rank 4: {2 * 4 * (32 + 32)} trainable parameters" in said
    assert "in fp32 on 1 x cpu" in said and "2 x 128 = 256 tokens each" in said
    rate = float(re.search(r"Peak learning rate (\S+) with AdamW", said)[1])
    assert rate == pytest.approx(logged("runs/chat", "lr")[1], rel=0.01)
    assert "without --stop-after" in said and commands(said)[0] == ["chat", "runs/chat"]


def test_the_next_commands_work(tmp_path):
    (tmp_path / "story.txt").write_text(story())
    said = run("train", "quick", "--data", "story.txt", "--steps", 2, "--out", "my run").err
    assert "Full training of all" in said and "with Muon (matrix)" in said
    assert [words[0] for words in commands(said)] == ["sample", "eval", "export", "export"]
    for words in commands(said):
        run(*[word.replace("FILE", "story.txt") for word in words])
    assert (tmp_path / "my run-export.gguf").exists()
