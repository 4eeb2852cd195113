"""`quick` takes its depth and its length from the size of the data."""

import json

import pytest

from support import job


def ids_file(folder, tokens):
    path = folder / "ids.jsonl"
    lines = (json.dumps({"input_ids": [number % 200] + [7] * 9999}) for number in range(tokens // 10_000))
    path.write_text("\n".join(lines))
    return str(path)


@pytest.mark.parametrize(
    ("data_tokens", "depth", "tokens"),
    [(10_000, 2, 40_000), (250_000, 3, 450_000), (1_000_000, 4, 900_000), (6_100_000, 4, 2_200_000)],
)
def test_depth_and_length_follow_the_data(data_tokens, depth, tokens, tmp_path):
    built = job("quick", data=ids_file(tmp_path, data_tokens), holdout=0)
    assert len(built.model.blocks()) == built.settings.model.depth == depth
    assert built.model.config.qk_norm == built.settings.model.qk_norm == (depth == 4)
    assert built.steps * built.settings.batch_rows * built.seq_len == pytest.approx(tokens, rel=0.03)


def test_what_the_user_gives_stands(tmp_path):
    built = job("quick", data=ids_file(tmp_path, 10_000), holdout=0, steps=3, model={"depth": 5, "qk_norm": False})
    assert (len(built.model.blocks()), built.model.config.qk_norm, built.steps) == (5, False, 3)
