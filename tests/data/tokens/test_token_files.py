"""Flat token files as other trainers write them, and where data comes from: folders, globs and buckets."""

import os
import struct
import sys
import time

import fsspec
import h5py
import numpy as np
import pytest

from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.sources import Source, absolute, find_sources, fingerprint, local_copy, total_bytes
from treadle.data.tokens.file_array import FileArray
from treadle.data.tokens.token_files import is_token_file, open_token_file, write_bin, write_hdf5
from treadle.errors import InputError
from treadle.storage import fingerprints

IDS = np.random.default_rng(0).integers(0, 50_257, 1000)


def headered(magic=20240520, version=1, count=1000, dtype="<u2"):
    return struct.pack("<3i", magic, version, count).ljust(1024, b"\0") + IDS.astype(dtype).tobytes()


@pytest.mark.parametrize("content", [headered(), headered(20240801, 7, dtype="<u4"), IDS.astype("<u2").tobytes()])
def test_bin_files_stay_on_disk(content, tmp_path):
    (tmp_path / "a.bin").write_bytes(content)
    tokens = open_token_file(str(tmp_path / "a.bin")).tokens
    assert isinstance(tokens, FileArray)
    assert np.array_equal(tokens[:], IDS)


def test_a_written_shard_has_the_documented_bytes(tmp_path):
    write_bin(tmp_path / "shard", IDS)
    assert (tmp_path / "shard").read_bytes() == headered()
    assert is_token_file(str(tmp_path / "shard")) and not is_token_file(__file__)


def test_fault_19_wide_ids_survive_hdf5_and_are_refused_by_bin(tmp_path):
    ids = np.array([65_535, 65_536, 150_000])
    assert write_hdf5(tmp_path / "a.h5", [ids[:1], ids[:0], ids[1:]], "gpt2", 50_256) == 3
    with h5py.File(tmp_path / "a.h5") as file:
        assert (file["tokens"].dtype, file["tokens"][:].tolist()) == (np.int32, ids.tolist())
    opened = open_token_file(str(tmp_path / "a.h5"))
    assert (opened.tokens[1:].tolist(), opened.tokenizer, opened.eos_id) == ([65_536, 150_000], "gpt2", 50_256)
    with pytest.raises(InputError, match="65,535"):
        write_bin(tmp_path / "a.bin", ids)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def failing():
        yield IDS[:5]
        raise InputError("a malformed line")

    write_hdf5(tmp_path / "a.h5", [IDS], None, None)
    with pytest.raises(InputError):
        write_hdf5(tmp_path / "a.h5", failing(), None, None)
    assert os.listdir(tmp_path) == ["a.h5"]
    assert np.array_equal(open_token_file(str(tmp_path / "a.h5")).tokens[:], IDS)


@pytest.mark.parametrize("storage", [{}, {"chunks": (64,)}, {"compression": "gzip"}])
@pytest.mark.parametrize("dtype", ["u2", ">i4", "i8"])
def test_hdf5_of_any_integer_type_and_storage(storage, dtype, tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w", userblock_size=512) as file:
        file.create_dataset("tokens", data=IDS.astype(dtype), **storage)
    opened = open_token_file(str(tmp_path / "a.hdf5"))
    assert (len(opened.tokens), opened.tokenizer, opened.eos_id) == (1000, None, None)
    assert np.array_equal(opened.tokens[60:700], IDS[60:700])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (headered(magic=20240521), "magic"),
        (headered(version=2), "version"),
        (headered()[:-2], "size"),
        (headered()[:100], "size"),
        (headered() + b"\0\0", "size"),
        (headered(count=2**31 - 1), "claims 2,147,483,647"),
        (headered(count=-1), "claims"),
        (IDS.astype("<u2").tobytes()[:-1], "odd"),
        (IDS.astype("<u4").tobytes(), "wider than 16 bits"),
        (b"PK\x03\x04 a model", "archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"\x89HDF\r\n\x1a\n and no more", "not a whole HDF5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_are_refused_by_name(content, message, tmp_path):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.bin.*{message}"):
        open_token_file(str(tmp_path / "a.bin"))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"name": "ids", "data": IDS}, "no dataset named 'tokens', only \\['ids'\\]"),
        ({"name": "tokens/inner", "data": IDS}, "no dataset named 'tokens'"),
        ({"data": IDS.reshape(10, 100)}, "one-dimensional"),
        ({"data": IDS / 2}, "integer"),
        ({"shape": (10**15,), "dtype": "i4", "chunks": (64,)}, "not all were written"),
        ({"shape": (100,), "dtype": "i4"}, "not all were written"),
        ({"shape": (10**9,), "dtype": "i4", "chunks": (10**9,)}, "limit"),
        ({"shape": (4,), "dtype": "i4", "external": [("other", 0, 16)]}, "other files"),
    ],
)
def test_wrong_datasets_are_refused_by_name(dataset, message, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(**{"name": "tokens"} | dataset)
    with pytest.raises(InputError, match=rf"a\.h5.*{message}"):
        open_token_file(str(tmp_path / "a.h5"))


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    root = tmp_path / "corpus [été]"
    for name in ["web/b.txt", "web/a/x.txt", "web/README.md", "web/.git/HEAD", "lang=en/web.jsonl.gz", "part-1.txt"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "web" / "a" / "loop").symlink_to(root / "web")
    monkeypatch.chdir(root)
    return root


def test_patterns_become_named_sources(corpus):
    patterns = ["web", "lang=en/web.jsonl.gz", "p/q=web/*.txt", "part-*.txt", "p/q=web/README.md", "lang=en"]
    assert find_sources(patterns) == [
        Source("web", ("web/a/x.txt", "web/b.txt")),
        Source("web-2", ("lang=en/web.jsonl.gz",)),
        Source("p/q", ("web/b.txt", "web/README.md")),
        Source("part", ("part-1.txt",)),
        Source("lang=en", ("lang=en/web.jsonl.gz",)),
    ]
    patterns += [".", "*.txt", "*/*/x.txt", f"{corpus}/web/*.txt"]
    here, moved = find_sources(patterns), [absolute(pattern) for pattern in patterns]
    os.chdir("/")
    assert find_sources(moved) == [Source(s.name, tuple(str(corpus / file) for file in s.files)) for s in here]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("part-2.txt", "Did you mean 'part-1.txt'"), ("*.bin", "no file matches"), ("none", "empty")],
)
def test_a_pattern_without_files_is_refused(pattern, message, corpus):
    (corpus / "none").mkdir()
    with pytest.raises(InputError, match=message):
        find_sources([pattern])


@pytest.mark.parametrize("remember_above", [0, 1 << 20])
def test_fault_20_one_changed_byte_changes_the_fingerprint(remember_above, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "REMEMBER_ABOVE", remember_above)
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", 0)
    a, b, copy = (str(tmp_path / name) for name in "abc")
    for path, text in [(a, "one"), (b, "two"), (copy, "one")]:
        (tmp_path / path).write_text(text)
    before, status = fingerprint([a, b]), os.stat(a)
    assert before == fingerprint([copy, b]) != fingerprint([b, a])
    time.sleep(0.02)  # file times tick in milliseconds
    (tmp_path / a).write_text("onE")
    os.utime(a, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint([a, b]) != before


def test_remote_files_are_listed_read_and_cached(tmp_path):
    store, bucket = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe(
        {f"{bucket}/web/a.jsonl": b'{"text": "a"}', f"{bucket}/web/README.md": b"", f"{bucket}/a.bin": headered()}
    )
    web, shards = find_sources([f"{bucket}/web", f"shards={bucket}/*.bin"])
    assert [record.fields for record in read_records(web.files, ReadOptions())] == [{"text": "a"}]
    assert (web.name, total_bytes(shards.files)) == ("web", 3024)
    assert np.array_equal(open_token_file(shards.files[0]).tokens, IDS)
    first = local_copy(shards.files[0])
    store.pipe(f"{bucket}/a.bin", headered()[:-1] + b"\1")
    assert local_copy(shards.files[0]).read_bytes() != first.read_bytes()
    with pytest.raises(InputError, match="no file matches"):
        find_sources([f"{bucket}/nothing"])


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    for module in ("s3fs", "h5py"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"\[s3\]"):
        find_sources(["s3://bucket/data"])
    with pytest.raises(InputError, match=r"\[hdf5\]"):
        write_hdf5(tmp_path / "a.h5", [IDS], None, None)


def test_an_hdf5_file_that_changes_while_it_is_open_is_refused(tmp_path):
    path = tmp_path / "a.h5"
    write_hdf5(path, [IDS], None, None)
    tokens = open_token_file(str(path)).tokens
    assert np.array_equal(tokens[:10], IDS[:10])
    path.write_bytes(path.read_bytes().replace(IDS.astype("<i4").tobytes(), IDS[::-1].astype("<i4").tobytes()))
    os.utime(path, (1, 1))
    with pytest.raises(InputError, match=r"a\.h5 was changed"):
        tokens[:10]
