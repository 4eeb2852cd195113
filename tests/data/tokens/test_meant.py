"""Tokens as the user meant them: masks beside ids, text that spells a special token, and other trainers' files."""

import json
import struct

import h5py
import numpy as np
import pytest

from treadle.data.chat.conversations import open_conversations
from treadle.data.chat.templates import Template
from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import find_sources
from treadle.data.tokens.store import open_source
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError

from support import TESTS, job, refused, run, write_jsonl

INPUTS = TESTS / "inputs"
PADDED = INPUTS / "ids_padded_with_labels.jsonl"
STORIES = INPUTS / "text_endoftext_separators.txt"
BYTES = Tokenizer.of_bytes()


def opened(path, **options):
    return open_source(find_sources([str(path)])[0], BYTES, ReadOptions(**options))


@pytest.fixture
def model(tmp_path):
    BYTES.save(tmp_path / "model")
    return tmp_path / "model"


def test_only_the_labelled_ids_train(model, tmp_path):
    rows = [json.loads(line) for line in PADDED.read_text().splitlines()]
    shown = run("data", "show", PADDED, "--init", model, "--json")
    assert [json.loads(line)["trained"] for line in shown.out.splitlines()] == [[False] * 4 + [True] * 2] * len(rows)
    assert f"{2 * len(rows)} of {6 * len(rows)} tokens (33.3%)" in shown.err and "longest 6" in shown.err

    run("data", "prepare", PADDED, "--out", tmp_path / "prepared")
    wanted = [label for row in rows for label in row["labels"] if label != -100]
    for data in (PADDED, tmp_path / "prepared"):
        built = job("quick", data=data, holdout=0, seq_len=6 * len(rows) - 1, batch_rows=1, steps=1)
        batch = built.stream.rows(0, 0, 1)
        assert batch.targets[batch.weights > 0].tolist() == wanted
    assert "loss mask" in refused("data", "prepare", PADDED, "--out", tmp_path / "a.h5")


def test_records_with_and_without_masks_share_a_store(tmp_path):
    rows = [{"input_ids": [1, 2]}, {"input_ids": [3, 4, 5], "loss_mask": [0, 0, 1]}, {"input_ids": [6]}]
    (tokens,) = opened(write_jsonl(tmp_path / "a.jsonl", rows))
    assert tokens.columns["trained"][:].tolist() == [True, True, False, False, True, True]


def test_separators_are_counted_and_end_documents_on_request(capsys, monkeypatch):
    for _ in range(2):  # the second time from the cache
        (tokens,) = opened(STORIES)
        assert "special token 48 times" in capsys.readouterr().err
    assert len(tokens.ends) == 1
    monkeypatch.setattr("treadle.data.read.formats.PIECE", 500)
    (tokens,) = opened(STORIES, special_ids=True)
    assert (len(tokens.ends), np.count_nonzero(tokens.ids[:] == BYTES.eos_id)) == (48, 48)
    assert BYTES.decode(tokens.ids[:].tolist(), specials=True) == STORIES.read_text().rstrip()


@pytest.mark.parametrize(("special_ids", "count"), [(False, 0), (True, 1)])
def test_a_marker_in_a_reply_is_one_trained_id_on_request(special_ids, count, tmp_path, capsys):
    tokenizer = Tokenizer.of_bytes({"eos_token": "</s>", "act_token": "<|act|>"})
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Go", "answer": "<|act|> left"}])
    options = ReadOptions(("chat", "pairs"), special_ids=special_ids)
    documents = open_conversations(find_sources([str(path)])[0], Template(tokenizer), options).documents
    assert np.count_nonzero(documents.ids[:][documents.trained[:]] == tokenizer.special_id("act")) == count
    assert "special token once (the first: '<|act|>')" in capsys.readouterr().err


def test_the_cache_repeats_what_was_skipped_and_unused(tmp_path, capsys):
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).write_text('{"text": "one", "url": "x"}\n{"text\n')
        opened(tmp_path / name, skip_bad_records=True)
        told = capsys.readouterr().err
        assert f"{name}, line 2: not valid JSON" in told and told.count("'url'") == 1


def test_megatron_and_numpy_files_give_their_ids(tmp_path):
    ids = np.arange(70_000, 70_100, dtype="<i4")
    ids.tofile(tmp_path / "a_text_document.bin")
    (tmp_path / "a_text_document.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 1, 2))
    np.save(tmp_path / "b.npy", ids)
    assert [part.ids[:].tolist() for part in opened(tmp_path)] == [ids.tolist()] * 2
    with pytest.raises(InputError, match=r"index of a Megatron.*\.bin"):
        opened(tmp_path / "a_text_document.idx")


def test_files_that_cannot_be_read_say_why(tmp_path):
    np.array([20240522, 1, 3, 40] + [0] * 252 + [7] * 60, "<i4").tofile(tmp_path / "hellaswag.bin")
    with pytest.raises(InputError, match="evaluation files"):
        opened(tmp_path / "hellaswag.bin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        tokens = file.create_dataset("tokens", (4,), "<i4", chunks=(4,), compression=32015, allow_unknown_filter=True)
        tokens.id.write_direct_chunk((0,), b"compressed")
    with pytest.raises(InputError, match="pip install hdf5plugin"):
        opened(tmp_path / "a.h5")


def test_chat_takes_ids_with_their_masks():
    examples = open_conversations(find_sources([str(PADDED)])[0], Template(BYTES), ReadOptions(("chat", "ids")))
    assert set(examples.columns["targets"]) == {2} and set(examples.lengths) == {6}
