"""A damaged cache is noticed and filled again, and large files are hashed once."""

import hashlib
import shutil

import pytest

from treadle.models.identity import model_digest
from treadle.storage import fingerprints

from support import assert_identical, run, tiny_runs, weights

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
