"""Checkpoints outside the run folder, in a bucket (fsspec's, in memory), and in the background; and `bench`."""

import gc
import json
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from treadle.run import checkpoint_tensors
from treadle.run import checkpoints as store
from treadle.run.checkpoint_tensors import load_shards, read_shards
from treadle.run.checkpoints import Checkpoints
from treadle.storage.remote import locate_folder

from support import assert_identical, attempt, logged, refused, run, story, weights


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    text = tmp_path_factory.mktemp("text") / "story.txt"
    text.write_text(story())
    return "train", "dense-tiny", "--data", text, "--steps", 6, "--batch-rows", 2, "--save-every", 2, "--log-every", 1


@pytest.fixture(scope="module")
def plain(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    run(*words, "--out", out)
    return out


@pytest.fixture
def bucket():
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.mark.parametrize("where", ["bucket", "disk"])
@pytest.mark.parametrize("flags", [(), ("--async-save",)])
def test_a_run_resumes_from_elsewhere(where, flags, words, plain, bucket, tmp_path):
    place, out = bucket if where == "bucket" else tmp_path / "elsewhere", tmp_path / "run"
    run(*words, *flags, "--out", out, "--checkpoints", place, "--stop-after", 3)
    assert "has none" in refused(*words, "--out", out, "--checkpoints", tmp_path / "empty")
    assert "Resuming after step 3" in run(*words, *flags, "--out", out).err  # the run remembers the place
    assert Checkpoints(locate_folder(place)).steps() == [4, 6] and not (out / "checkpoints").exists()
    assert logged(out) == logged(plain)
    assert_identical(weights(out), weights(plain))
    assert_identical(weights(place), weights(plain / "checkpoints/step-6"))


def test_a_bucket_outlives_the_run_folder_and_serves_one_run(words, plain, bucket, tmp_path):
    run(*words, "--out", tmp_path / "lost", "--checkpoints", bucket, "--stop-after", 4)
    assert "seed: 1337 -> 5" in refused(*words, "--out", tmp_path / "other", "--checkpoints", bucket, "--seed", 5)
    assert "Resuming after step 4" in run(*words, "--out", tmp_path / "new", "--checkpoints", bucket).err
    assert_identical(weights(tmp_path / "new"), weights(plain))


def test_checkpoints_that_are_not_this_runs_are_left_alone(words, plain, bucket, tmp_path):
    assert "seed: 1337 -> 5" in refused(*words, "--out", tmp_path, "--checkpoints", plain / "checkpoints", "--seed", 5)
    fsspec.filesystem("memory").pipe_file(f"{bucket}/step-100/weights.pt", b"another trainer's")
    assert "of an unknown run" in refused(*words, "--out", tmp_path, "--checkpoints", bucket)


@pytest.mark.parametrize("harm", ["no manifest", "a flipped bit"])
def test_fault_24_only_a_manifest_that_matches_makes_a_checkpoint_whole(harm, words, plain, bucket, tmp_path):
    words = (*words, "--out", tmp_path, "--checkpoints", bucket)
    run(*words, "--stop-after", 4)
    files = fsspec.filesystem("memory")
    if harm == "no manifest":
        files.rm(f"{bucket}/step-4/manifest.json")
    else:
        (shard,) = files.glob(f"{bucket}/step-4/*.safetensors")
        content = files.cat_file(shard)
        files.pipe_file(shard, content[:-1] + bytes([content[-1] ^ 1]))
    assert "Resuming after step 2" in run(*words).err
    assert_identical(weights(tmp_path), weights(plain))


@pytest.mark.parametrize("flags", [(), ("--async-save",)])
def test_a_failed_upload_fails_the_run_and_keeps_the_earlier_checkpoints(flags, words, bucket, tmp_path, monkeypatch):
    def put_file(self, file, path, real=MemoryFileSystem.put_file):
        if path.endswith("step-6/progress.json"):
            raise RuntimeError("connection reset")  # a store's errors are of classes of its own
        real(self, file, path)

    monkeypatch.setattr(MemoryFileSystem, "put_file", put_file)
    result = attempt(*words, *flags, "--out", tmp_path, "--checkpoints", bucket)
    assert result.status == 1 and "connection reset" in result.err
    assert Checkpoints(locate_folder(bucket)).steps() == [2, 4]


@pytest.mark.parametrize("request_name", ["info", "ls", "_open"])
def test_a_store_that_fails_is_not_taken_for_missing_or_damaged(request_name, bucket, monkeypatch):
    checkpoints = Checkpoints(locate_folder(bucket))
    checkpoints.save(1, {"model/a": torch.ones(3)}, {}, Path.mkdir)

    def fail(*arguments, **keywords):
        raise ValueError("token expired")

    monkeypatch.setattr(MemoryFileSystem, request_name, fail)
    with pytest.raises(OSError, match="token expired"):
        checkpoints.newest_sound()


def test_only_the_files_that_are_needed_leave_the_bucket(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))
    monkeypatch.setattr(checkpoint_tensors, "FILE_BYTES", 24)
    state = {name: torch.randn(2, 3) for name in "abc"}
    checkpoints = Checkpoints(locate_folder(bucket))
    checkpoints.save(1, state, {}, Path.mkdir)
    downloads = []

    def get_file(self, path, file, real=MemoryFileSystem.get_file):
        downloads.append(path.rpartition("-model-")[2])
        real(self, path, file)

    monkeypatch.setattr(MemoryFileSystem, "get_file", get_file)
    loaded = {"b": torch.zeros(2, 3)}
    load_shards(checkpoints.path(1), loaded)
    assert torch.equal(loaded["b"], state["b"])
    assert torch.equal(read_shards(checkpoints.path(1))["c"](), state["c"])
    assert downloads == ["00002-of-00003.safetensors", "00003-of-00003.safetensors"]
    gc.collect()
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_save_in_the_background_holds_the_values_of_its_own_step(tmp_path, monkeypatch):
    changed, write = threading.Event(), store.write_shards
    monkeypatch.setattr(store, "write_shards", lambda *arguments: changed.wait(60) and write(*arguments))
    checkpoints, state = Checkpoints(tmp_path, background=True), {"model/a": torch.ones(3), "model/b": torch.tensor(2)}
    checkpoints.save(1, state, {}, lambda folder: None)
    assert checkpoints.steps() == []
    state["model/a"].zero_()
    changed.set()
    checkpoints.wait()
    found = {name: read() for name, read in read_shards(checkpoints.path(1)).items()}
    assert_identical(found, {"model/a": torch.ones(3), "model/b": torch.tensor(2)})


def test_bench_times_the_real_step_and_leaves_out_the_warm_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ("bench", "dense-tiny", "--batch-rows", 2, "--steps", 5, "--warmup", 2)
    result = json.loads(run(*words, "--json", "--peak-flops", 1e12).out)
    timed = sorted(step["seconds"] for step in result["steps"][2:])
    assert len(timed) == 3 and result["median_step_seconds"] == timed[1]
    assert result["tokens_per_s"] == 2 * 32 / timed[1] and 0 < result["mfu_attended"] < result["mfu"]
    assert len({step["loss"] for step in result["steps"]}) == 5 and result["parameter_dtype"] == "float32"
    table = run(*words, "--bf16-parameters").out
    assert "bfloat16 parameters (training keeps float32)" in table and "give --peak-flops" in table
    assert not any(tmp_path.iterdir())
