"""Small twins of benchmarks/large_corpus.py and bucket_shards.py, and held-out documents that recur in shards."""

import hashlib
import resource
import tracemalloc
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data import masked_copies, threads
from treadle.data.masked_copies import HeldOutDocuments
from treadle.data.tokens import id_checks
from treadle.data.tokens.store import Tokens
from treadle.data.tokens.token_files import write_bin, write_hdf5
from treadle.data.windows import Span
from treadle.errors import InputError
from treadle.step import Trainer
from treadle.storage import fingerprints, ranges, remote

from support import assert_identical, job, logged, refused, run, summary, weights, write_ids
from support.bucket import s3_server

END = 256
"""The id that ends a document, for the tokenizer `bytes`."""
SHORT = {"steps": 6, "batch_rows": 2, "eval_rows": 2}


def random_text(tokens, seed):
    ids = np.random.default_rng(seed).integers(0, END, tokens)
    ids[:: 40 + seed] = END
    return ids


@contextmanager
def spare_files(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("suffix", [".bin", ".h5", ".jsonl"])
def test_more_sources_than_may_be_open(suffix, tmp_path):
    paths = [tmp_path / f"part-{number}{suffix}" for number in range(130)]
    for number, path in enumerate(paths):
        ids = np.random.default_rng(number).integers(0, 256, 40)
        if suffix == ".bin":
            write_bin(path, ids)
        elif suffix == ".h5":
            write_hdf5(path, [ids], None, None)
        else:
            write_ids(path, [40], seed=number)
    with spare_files(120):
        stream = job("dense-tiny", data=list(map(str, paths)), steps=1, batch_rows=130).stream
        assert len(stream.rows(0, 0, 130).tokens.unique(dim=0)) == 130


def test_a_restart_reads_no_shard_whole_and_notices_one_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", 0)
    for number in range(8):
        write_bin(tmp_path / "shards" / f"{number}.bin", random_text(2**16, number))
    values = {"data": [str(tmp_path / "shards")], "tokenizer": "bytes", "model.vocab_size": 384, **SHORT}
    first = job("dense-tiny", **values).fingerprints

    lengths = []
    read = ranges.LocalFile.read
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "_known", {})  # as in a new process
        patch.setattr(hashlib, "file_digest", None)
        patch.setattr(ranges.LocalFile, "read", lambda file, a, b: lengths.append(b - a) or read(file, a, b))
        assert job("dense-tiny", **values).fingerprints == first
    assert sum(lengths) < 2**17  # of one shard

    with (tmp_path / "shards" / "3.bin").open("r+b") as file:
        file.seek(5000)
        file.write(b"\1\0\2\0")
    assert job("dense-tiny", **values).fingerprints["data"] != first["data"]


def test_memory_does_not_grow_with_a_shard(tmp_path):
    peaks = []
    for megabytes in (16, 16, 160):  # the first also pays for imports
        path = tmp_path / f"{len(peaks)}.bin"
        with path.open("wb") as file:
            file.write(random_text(1000, len(peaks)).clip(max=255).astype("<u2").tobytes())
            file.truncate(megabytes << 20)
        tracemalloc.start()
        built = job("dense-tiny", data=[str(path)], **SHORT)
        built.stream.rows(0, 0, 2)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert str(path) not in [mapping.path for mapping in psutil.Process().memory_maps()]
    assert peaks[2] < peaks[1] + 2**20


@given(st.lists(st.lists(st.integers(1, 2), max_size=12), min_size=1, max_size=12), st.data())
def test_masked_copies_equal_the_plain_definition(documents, draws):
    documents = [[*ids, 0] for ids in documents]
    held_out = draws.draw(st.lists(st.sampled_from(documents), min_size=1, max_size=3))
    offset = draws.draw(st.integers(0, len(held_out[0]) - 1))

    def span(parts, name, start):
        tokens = Tokens(ids=np.concatenate(parts), eos_id=0, place="", content=name, key=name, largest=(2, ""))
        return Span(tokens, start, len(tokens.ids))

    wanted = []
    for ids in documents:
        trained = offset if ids == held_out[0] else len(ids)
        if ids in held_out[1:]:
            trained = 0
        wanted += [True] * trained + [False] * (len(ids) - trained)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masked_copies, "FIRST_MARGIN", 1)
        patch.setattr(masked_copies, "CHUNK_TOKENS", 5)
        masked = HeldOutDocuments([span(held_out, "held out", offset)]).masked_in(span(documents, "train", 0))
        for start in range(len(wanted)):
            assert masked.tokens.columns["trained"][start : start + 3].tolist() == wanted[start : start + 3]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Sixteen, on a disk and in a bucket. The first repeats the last one's last documents over and over."""
    folder = tmp_path_factory.mktemp("shards")
    texts = [random_text(2**16, number) for number in range(16)]
    texts[-1][[-300, -1]] = END
    texts[0] = np.tile(texts[-1][-299:], 200)
    with pytest.MonkeyPatch.context() as patch, s3_server(patch) as server:
        patch.setenv("AWS_MAX_ATTEMPTS", "1")  # botocore's pauses between its own tries are long
        for number, ids in enumerate(texts):
            write_bin(folder / f"{number:02}.bin", ids)
            server.store.put_file(str(folder / f"{number:02}.bin"), f"loom/shards/{number:02}.bin")
        yield folder, server


@pytest.fixture
def server(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    shards[1].reset()
    yield shards[1]
    shards[1].fault = lambda number: None


def test_copies_of_held_out_documents_in_a_large_corpus_are_no_targets(shards, tmp_path, capsys):
    folder, _ = shards
    (tmp_path / "same.bin").write_bytes((folder / "15.bin").read_bytes())
    values = {"tokenizer": "bytes", "model.vocab_size": 384, "steps": 1, "batch_rows": 400}
    built = job("dense-tiny", data=[f"a={tmp_path / 'same.bin'}", f"a={folder}"], **values)
    is_copy = [origin["file"].endswith("00.bin") for origin in built.stream.origins(0)]
    assert 0 < sum(is_copy) < 400
    assert built.stream.rows(0, 0, 400).weights.sum(1).tolist() == [0 if copy else 32 for copy in is_copy]
    assert capsys.readouterr().err.count("Such copies are masked") == 1
    stretches = built.stream.data.stretches()
    assert stretches[0] == stretches[-1] and stretches[0].stop < 0.96 * 2**16


def test_a_run_on_a_bucket_reads_little_survives_faults_and_equals_the_local_one(shards, server, tmp_path, monkeypatch):
    import s3fs

    words = ["train", "dense-tiny", "--tokenizer", "bytes", "--model.vocab-size", 384, "--isolate-documents"]
    words += ["--steps", 6, "--batch-rows", 3, "--eval-rows", 2, "--log-every", 1]
    run(*words, "--data", f"text={shards[0]}", "--out", tmp_path / "local")

    monkeypatch.setattr(s3fs.S3FileSystem, "read_timeout", 1)
    s3fs.S3FileSystem.clear_instance_cache()
    server.stall_seconds = 1.5
    outages = dict.fromkeys([0, 9, 44, 45, 46], "ServiceUnavailable")
    server.fault = (outages | {2: "SlowDown", 60: "timeout"}).get
    run(*words, "--data", "text=s3://loom/shards", "--out", tmp_path / "remote")
    assert server.faults.total() == 7
    assert server.bytes_sent < 0.1 * sum(path.stat().st_size for path in shards[0].iterdir())
    assert logged(tmp_path / "remote") == logged(tmp_path / "local")
    assert summary(tmp_path / "remote")["eval"] == summary(tmp_path / "local")["eval"]
    assert_identical(weights(tmp_path / "remote"), weights(tmp_path / "local"))


def test_rows_are_requested_ahead_of_their_step(server):
    built = job("dense-tiny", data=["s3://loom/shards/0[12].bin"], **{**SHORT, "steps": 4, "model.vocab_size": 384})
    trainer = Trainer(built)
    trainer.read(0)
    for pending in list(threads._pending.values()):
        pending.wait()
    server.reset()
    assert [len(batch) for step in (1, 2, 3) for batch in trainer.read(step)] == [2, 2, 2]
    assert not server.requests


def test_the_cache_of_ranges_is_bounded_and_checked(shards, server, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "CACHED_RANGES", 3)
    content = (shards[0] / "05.bin").read_bytes()
    url = "s3://loom/shards/05.bin"
    file = ranges.BucketFile(url)
    for start in range(2000, 3000, 100):
        assert file.read(start, start + 100) == content[start : start + 100]
    slots = list((tmp_path / "cache" / "ranges").iterdir())
    assert len(slots) <= 3
    server.reset()
    assert ranges.BucketFile(url).read(2900, 3000) == content[2900:3000] and not server.requests["GET"]
    for slot in slots:
        slot.write_bytes(b"x" + slot.read_bytes()[1:])
    assert ranges.BucketFile(url).read(2900, 3000) == content[2900:3000]


def test_a_bucket_that_stays_down_is_named(server, monkeypatch):
    file = ranges.BucketFile("s3://loom/shards/05.bin")
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    server.fault = lambda number: "ServiceUnavailable"
    with pytest.raises(InputError, match=r"05\.bin: cannot be read"):
        file.read(0, 10)


def test_an_object_that_changes_is_noticed(server):
    url = "s3://loom/changing/a.bin"
    ids = random_text(20_000, 0).astype("<u2")
    server.store.pipe(url, ids.tobytes())
    values = {"data": ["s3://loom/changing"], "holdout": 0, "eval_train": False, "model.vocab_size": 384, "steps": 6}
    before = job("dense-tiny", **values)
    before.stream.rows(1, 0, 1)
    not_yet_opened = ranges.BucketFile(url)
    server.store.pipe(url, ids[::-1].tobytes())
    with pytest.raises(InputError, match=r"a\.bin.* changed"):
        before.stream.rows(0, 0, 1)
    with pytest.raises(InputError, match=r"a\.bin.* changed"):
        not_yet_opened.read(0, 10)
    assert job("dense-tiny", **values).fingerprints["data"] != before.fingerprints["data"]


def test_ids_in_a_bucket_are_checked_as_they_are_read_and_can_size_the_vocabulary(server, tmp_path, monkeypatch):
    monkeypatch.setattr(id_checks, "SCAN_TOKENS", 700)
    ids = random_text(1200, 0).clip(max=255).astype("<u2")
    ids[1100] = 300
    server.store.pipe("loom/large-id/a.bin", ids.tobytes())
    words = ["--data", "s3://loom/large-id", "--holdout", 0, "--epochs", 1, "--batch-rows", 2, "--seq-len", 599]
    told = refused("train", "dense-tiny", *words, "--out", tmp_path / "run")
    assert "a.bin, token 1100: the id 300 is outside the model's vocabulary of 256" in told
    assert job("quick", data=["s3://loom/large-id"], steps=1).model.vocab_size == 384
