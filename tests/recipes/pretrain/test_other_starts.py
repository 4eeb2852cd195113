"""Pretraining a looped model, going on from a tuned mixture of experts, and token files that name no tokenizer."""

import json
import shutil

import h5py
import numpy as np
import pytest

from treadle.errors import InputError

from support import assert_identical, job, logged, refused, run, summary, tiny_runs, weights, write_ids


@pytest.fixture
def looped(tmp_path):
    (tmp_path / "fresh").mkdir()
    shutil.copy(tiny_runs.LOOPED / "model" / "config.json", tmp_path / "fresh")
    data = write_ids(tmp_path / "ids.jsonl", [40] * 30, vocab_size=50)
    return ["train", "dense", "--init", tmp_path / "fresh", "--data", data, "--seq-len", 16, "--batch-rows", 2]


def test_a_fresh_looped_model_draws_its_loop_counts_and_resumes(looped, tmp_path):
    words = [*looped, "--steps", 8, "--loops", 1, 3, "--log-every", 1]
    run(*words, "--out", tmp_path / "whole")
    run(*words, "--out", tmp_path / "parts", "--stop-after", 3)
    run(*words, "--out", tmp_path / "parts")
    assert_identical(weights(tmp_path / "parts"), weights(tmp_path / "whole"))

    counts = list(logged(tmp_path / "whole", "loops").values())
    costs = np.diff([0, *logged(tmp_path / "whole", "flops").values()])
    assert set(counts) == {1, 3} and costs[counts.index(3)] > costs[counts.index(1)]
    evaluations = summary(tmp_path / "whole")["evaluations"]
    assert evaluations["eval/loops_1"]["loss"] != evaluations["eval/loops_3"]["loss"]


def test_a_single_loop_count_becomes_the_models_own(looped, tmp_path):
    run(*looped, "--steps", 1, "--loops", 5, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/model/config.json").read_text())["n_recurrent_loops"] == 5
    assert "for looped models" in refused("plan", "dense-tiny", "--loops", 2)
    assert "a weight for each" in refused("plan", "dense-tiny", "--loops", 1, 2, "--loop-probs", 1)


def test_a_frozen_router_bias_is_not_inherited(tmp_path):
    words = tiny_runs.words("moe", tiny_runs.prepare(tmp_path), steps=1)
    run("train", *words, "--model.freeze-bias", "--out", tmp_path / "frozen")
    later = {"init": str(tmp_path / "frozen"), "seq_len": 48}
    assert not job("moe-laptop", **later).model.config.freeze_bias
    assert not job("dense", **later).model.config.freeze_bias
    assert job("moe-laptop", **later, model={"freeze_bias": True}).model.config.freeze_bias


def bare_corpus(path, largest):
    with h5py.File(path, "w") as file:
        file["tokens"] = np.tile(np.array([464, 3290, 13, largest], np.int32), 2000)
    return [str(path)]


def test_a_bare_corpus_of_gpt2s_ids_gets_that_tokenizer(tmp_path, hub, monkeypatch):
    from treadle.data.tokens.tokenizer import Tokenizer

    data = bare_corpus(tmp_path / "pile.h5", 50256)
    with_tokenizer = job("dense-smoke", data=data)
    assert with_tokenizer.tokenizer.decode([464, 3290, 13]) == "The dog."
    assert job("dense-smoke", data=bare_corpus(tmp_path / "other.h5", 50000)).tokenizer is None

    def unreachable(name):
        raise InputError("The Hub cannot be reached.")

    monkeypatch.setattr(Tokenizer, "load", unreachable)
    without = job("dense-smoke", data=data)
    assert without.tokenizer is None and without.fingerprints == with_tokenizer.fingerprints
