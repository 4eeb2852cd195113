"""A damaged cache is noticed and filled again, and large files are hashed once."""

import hashlib
import os
import shutil

import numpy as np
import pytest

from treadle.models.identity import model_digest
from treadle.step import Trainer
from treadle.storage import fingerprints

from support import assert_identical, refused, run, tiny_runs, weights

SHARD = np.random.default_rng(0).integers(256, size=20_000, dtype="<u2").tobytes()
DAMAGE = {
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "deleted": lambda file: file.unlink(),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_runs.prepare(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("name", "file"), [("dense", "tokens.bin"), ("dense", "tokenizer.json"), ("chat", "trained.bin")]
)
def test_a_run_resumes_as_it_would_have_whatever_happened_to_the_cache(name, file, data, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    words = ["train", *tiny_runs.words(name, data, 2), "--out"]
    run(*words, tmp_path / "whole")
    run(*words, tmp_path / "stopped", "--stop-after", 1)
    for kind, damage in DAMAGE.items():
        (cached,) = (tmp_path / "cache").rglob(file)
        damage(cached)
        out = shutil.copytree(tmp_path / "stopped", tmp_path / kind)
        assert "is damaged, so it is filled again" in run(*words, out).err
        assert_identical(weights(out), weights(tmp_path / "whole"))


@pytest.mark.parametrize("name", ["writer", "classifier", "shard"])
def test_tokens_that_are_cut_off_in_mid_run_stop_it_with_a_message(name, data, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    shard = tmp_path / "tokens.bin"
    if name == "shard":
        shard.write_bytes(SHARD)
        words = ["train", "dense-tiny", "--data", shard, "--steps", 4, "--seq-len", 32, "--batch-rows", 2]
    else:
        words = ["train", *tiny_runs.words(name, data)]
    words += ["--save-every", 1, "--out"]
    run(*words, tmp_path / "whole")
    (file,) = tmp_path.rglob("tokens.bin")
    read = Trainer.read

    def cut_off_and_read(trainer, step):
        if step == 2:
            os.truncate(file, 0)
        return read(trainer, step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "read", cut_off_and_read)
        assert f"{file} was changed or cut off" in refused(*words, tmp_path / "broken")
    if name == "shard":
        shard.write_bytes(SHARD)
    run(*words, tmp_path / "broken")
    assert_identical(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


def test_a_large_file_or_model_is_read_once(data, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "REMEMBER_ABOVE", 0)
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", 0)
    file = data / "story.txt"
    assert fingerprints.file_digest(file) == hashlib.sha256(file.read_bytes()).hexdigest()
    before = fingerprints.file_digest(file), model_digest(data / "base")
    assert model_digest(shutil.copytree(data / "base", tmp_path / "copy")) == before[1]

    monkeypatch.setattr(hashlib, "file_digest", None)
    monkeypatch.setattr("treadle.models.identity.hashlib", None)
    assert (fingerprints.file_digest(file), model_digest(data / "base")) == before
