"""Wrapped, adapted and looped models on two ranks, against one process."""

import pytest

from support import logged, relative_error, run, weights
from support.chat import GPT2, write_decoder, write_dialogues, write_foreign
from support.forking import Processes, command
from support.tiny_runs import LOOPED


def each(commands):
    for words in commands:
        command(*words)


@pytest.mark.slow
def test_two_ranks_agree_with_one_even_with_fewer_held_out_rows_than_ranks(tmp_path):
    wrapped = write_foreign(tmp_path / "wrapped", "bloom", hidden_size=32, num_hidden_layers=2, n_head=4)
    fused = write_decoder(tmp_path / "fused", GPT2, tie_word_embeddings=False)
    common = ("train", "chat", "--data", write_dialogues(tmp_path), "--steps", 2, "--seq-len", 256, "--batch-rows", 3)
    common += ("--holdout", 0.01, "--sample-replies", 0, "--optim.eps", 1e-4)
    lora = ("--init", fused, "--adapter.rank", 2, "--adapter.tokens", 3, 4)
    cases = [(("--init", wrapped), "shard"), (lora, "shard"), (lora, "pipeline")]
    cases.append((("--init", LOOPED / "model"), "shard"))
    spread = [
        (*common, *flags, f"--layout.{axis}", 2, "--out", tmp_path / f"two-{n}")
        for n, (flags, axis) in enumerate(cases)
    ]
    ranks = Processes(each, spread, ranks=2)
    for n, (flags, _) in enumerate(cases):
        run(*common, *flags, "--out", tmp_path / f"one-{n}")
    ranks.succeed()
    for one, two in ((tmp_path / f"one-{n}", tmp_path / f"two-{n}") for n in range(len(cases))):
        for key in ("loss", "grad_norm", "eval/loss", "eval/tokens"):
            assert logged(two, key) == pytest.approx(logged(one, key), rel=1e-5)
        assert relative_error(weights(two), weights(one)) < 1e-5
