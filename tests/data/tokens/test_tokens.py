"""Tokenizers, the store of token ids, and its cache."""

import json
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.data.read.records import ReadOptions, Record
from treadle.data.read.sources import find_sources
from treadle.data.tokens import cutting, encode, store
from treadle.data.tokens.tokenizer import Tokenizer

from support import job, refused, run, story, write_jsonl
from support.forking import Processes


@pytest.fixture(scope="module")
def learned():
    return Tokenizer.learn([story(), "  \n\n 12's" * 99], 400)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def stored(path, tokenizer):
    (tokens,) = store.open_source(find_sources([str(path)])[0], tokenizer, ReadOptions())
    return tokens


def text_file(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@given(st.text())
def test_text_round_trips_and_its_bytes_are_counted(learned, text):
    for tokenizer in (learned, Tokenizer.of_bytes()):
        ids = tokenizer.encode(text + "<|endoftext|>")
        assert tokenizer.eos_id not in ids
        assert tokenizer.decode(ids) == text + "<|endoftext|>"
        assert tokenizer.byte_lengths[[*ids, tokenizer.eos_id]].sum() == len(text.encode()) + 13


def test_a_saved_tokenizer_is_the_same_one(learned, tmp_path):
    for tokenizer in (learned, Tokenizer.of_bytes(), Tokenizer.of_bytes({})):
        tokenizer.save(tmp_path)
        assert Tokenizer.load(tmp_path).fingerprint == tokenizer.fingerprint


def test_each_document_is_closed_and_empty_ones_are_skipped(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": ""}, {"text": "c"}])
    tokens = stored(data, Tokenizer.of_bytes())
    assert (tokens.ids[:].tolist(), tokens.ends[:].tolist()) == ([97, 98, 256, 99, 256], [3, 5])


@pytest.mark.parametrize("kind", ["byte level", "metaspace", "prefix space"])
def test_cutting_a_long_text_into_pieces_changes_no_id(kind, learned, tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_CHARACTERS", 64)
    monkeypatch.setattr(encode, "BATCH_CHARACTERS", 1000)
    words = ["The", " wool", " ", "  ", "\n", "\n\n", "\t", "'s", ".", "é", "語", "12"]
    text = "A" + "".join(random.Random(0).choices(words, k=3000)) + "."
    backend = tokenizers.Tokenizer.from_str(learned.backend.to_str())
    if kind == "prefix space":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "metaspace":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=200, show_progress=False))
    tokenizer, sizes = Tokenizer(backend, {}, kind), []
    encode_many = tokenizer.encode_many
    monkeypatch.setattr(tokenizer, "encode_many", lambda texts: sizes.extend(map(len, texts)) or encode_many(texts))
    assert stored(text_file(tmp_path / "a.txt", text), tokenizer).ids[:].tolist() == tokenizer.encode(text)
    assert len(sizes) > 5


def test_paragraphs_without_spaces_are_cut_too(learned, monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_CHARACTERS", 200)
    text = ("日本語の文。" * 20 + "\n\n") * 9
    runs = [ids for ids, _, _ in encode.documents([Record("text", {"text": text})], learned, ReadOptions())]
    assert len(runs) > 1
    assert [token for ids in runs for token in ids] == [*learned.encode(text), learned.eos_id]


def test_preparing_text_learns_a_tokenizer_if_none_is_named(tmp_path):
    run("data", "prepare", text_file(tmp_path / "a.txt", story()), "--out", tmp_path / "prepared")
    tokenizer = Tokenizer.load(tmp_path / "prepared")
    assert tokenizer.size > 257
    assert tokenizer.decode(stored(tmp_path / "prepared", tokenizer).ids[:].tolist()) == story()


def test_fault_19_ids_above_65535_survive(tmp_path):
    ids = [65_535, 65_536, 150_000, 1]
    data = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ids}])
    run("data", "prepare", data, "--out", tmp_path / "prepared")
    assert stored(data, None).ids[:].tolist() == stored(tmp_path / "prepared", None).ids[:].tolist() == ids


def test_fault_19_also_when_only_an_added_token_crosses_the_limit(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(2**16)}, unk_token="0"))
    backend.add_special_tokens(["<end>"])
    tokenizer = Tokenizer(backend, {"eos_token": "<end>"}, "wide")
    assert stored(text_file(tmp_path / "a.txt", "65535"), tokenizer).ids[:].tolist() == [65_535, 65_536]


def test_fault_20_the_cache_follows_content_and_vocabulary_not_paths(cache, tmp_path):
    def entries(data, **changes):
        job("quick", data=data, **{"tokenizer": "bpe:300"} | changes)
        return tuple(len(list(cache.glob(f"{kind}/*/"))) for kind in ("tokenizers", "tokens"))

    data = text_file(tmp_path / "a.txt", story())
    assert entries(data) == (1, 1)
    assert entries(text_file(tmp_path / "b.txt", story()), out="elsewhere", seed=5) == (1, 1)
    assert entries(data, tokenizer="bpe:301") == (2, 2)
    before = data.stat()
    data.write_bytes(data.read_bytes()[:-3] + b"?" + data.read_bytes()[-2:])
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert entries(data) == (3, 3)


def test_a_learned_vocabulary_does_not_see_the_held_out_text(tmp_path):
    data = text_file(tmp_path / "a.txt", story() + " xyzzy" * 100)
    whole, cut = (job("quick", data=data, tokenizer="bpe:400", holdout=share).tokenizer for share in (0, 0.05))
    assert len(whole.encode(" xyzzy")) == 1
    assert len(cut.encode(" xyzzy")) == 6


def fill_slowly(data, result):
    write = store.write_store

    def slowly(*arguments):
        print("filling", flush=True)
        time.sleep(0.5)
        return write(*arguments)

    store.write_store = slowly
    np.save(result, stored(data, Tokenizer.of_bytes({})).ids)


@pytest.mark.slow
def test_two_runs_fill_one_cache_at_once(cache, tmp_path):
    data = text_file(tmp_path / "a.txt", story())
    both = [Processes(fill_slowly, data, tmp_path / f"{n}.npy") for n in range(2)]
    assert "".join(process.succeed() for process in both).count("filling") == 1
    for n in range(2):
        assert np.load(tmp_path / f"{n}.npy").tolist() == list(story().encode())


def test_a_refused_file_leaves_nothing_in_the_cache(cache, tmp_path):
    refused("train", "quick", "--tokenizer", "bytes", "--data", text_file(tmp_path / "a.jsonl", '{"text": "a"}\n{'))
    assert not [path for path in cache.glob("[!.]*/**/*") if path.is_file() and path.suffix != ".lock"]


def test_prepared_data_gives_the_same_rows_and_is_checked(tmp_path):
    data, prepared = text_file(tmp_path / "a.txt", story()), tmp_path / "prepared"
    run("data", "prepare", data, "--out", prepared, "--tokenizer", "bytes")
    direct, ahead = job("quick", data=data, tokenizer="bytes"), job("quick", data=prepared)
    assert direct.stream.rows(0, 0, 4).tokens.tolist() == ahead.stream.rows(0, 0, 4).tokens.tolist()
    Tokenizer.of_bytes({}).save(tmp_path / "other")
    assert "another tokenizer" in refused("train", "quick", "--data", prepared, "--tokenizer", tmp_path / "other")
    os.truncate(prepared / "tokens.bin", 100)
    assert "cut off" in refused("train", "quick", "--data", prepared)
    (prepared / "prepared.json").write_text("{}")
    assert "prepared.json" in refused("train", "quick", "--data", prepared)


def test_a_folder_may_hold_text_and_ids_and_an_empty_file(tmp_path):
    (tmp_path / "data").mkdir()
    Path(tmp_path / "data/a.txt").touch()
    text_file(tmp_path / "data/b.txt", story())
    np.arange(200, dtype="<u2").tofile(tmp_path / "data/c.bin")
    built = job("quick", data=tmp_path / "data", tokenizer="bpe:300", holdout=0)
    assert built.facts["tokens"] == 200 + len(built.tokenizer.encode(story())) + 1


@pytest.fixture(scope="module")
def barely_trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("barely")
    data = text_file(folder / "a.txt", story())
    run("train", "dense-smoke", "--data", data, "--out", folder / "run", "--tokenizer", "bytes", *SHORT)
    return folder


SHORT = ["--steps", 1, "--batch-rows", 1, "--seq-len", 64, "--model.hidden-size", 16]


def test_bits_per_byte_are_the_scores_over_the_bytes(barely_trained, tmp_path):
    data = text_file(tmp_path / "a.txt", "Zoë's café.")
    result = json.loads(run("eval", barely_trained / "run", "--data", data, "--json").out)
    loaded = treadle.load(barely_trained / "run")
    nats = -sum(loaded.logprobs([*"Zoë's café.".encode(), 256]))
    assert (result["tokens"], result["bpb"]) == (13, pytest.approx(nats / np.log(2) / 12))


def test_samples_stay_within_the_tokenizer_and_stream_as_they_decode(barely_trained):
    loaded = treadle.load(barely_trained / "run")
    assert loaded.model.vocab_size > loaded.tokenizer.size
    for seed in range(5):
        ids = list(loaded.generate_ids(list("Zoë".encode()), max_tokens=50, seed=seed, temperature=5))
        assert max(ids) < loaded.tokenizer.size
        assert loaded.generate("Zoë", max_tokens=50, seed=seed, temperature=5) == loaded.tokenizer.decode(ids)
    assert loaded.generate("a", max_tokens=9, top_p=1e-9) == loaded.generate("a", max_tokens=9, temperature=0)
    assert loaded.generate("", max_tokens=9, seed=1) != loaded.generate("", max_tokens=9, seed=2)
