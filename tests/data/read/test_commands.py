"""`treadle data show` and `treadle data prepare`, as a user runs them."""

import json

import numpy as np
import pyarrow
import pytest

from treadle.data.tokens.token_files import open_token_file
from treadle.data.tokens.tokenizer import Tokenizer

from support import TESTS, assert_identical, refused, run, weights

INPUTS = TESTS / "inputs"
TEXTS = ["Tides rise. " * 30, "A quoted <|endoftext|> is text. " * 10, "Été. " * 40]


@pytest.fixture
def pile(tmp_path):
    lines = "\n\n".join(json.dumps({"text": text}) for text in [TEXTS[0], "", *TEXTS[1:]])
    (tmp_path / "pile.jsonl.zst").write_bytes(pyarrow.compress(lines.encode(), "zstd", asbytes=True))
    return tmp_path / "pile.jsonl.zst"


def test_show_prints_every_case_or_exits_2():
    for case in json.loads((INPUTS / "cases.json").read_text()):
        columns = [f"{field}={name}" for field, name in case.get("columns", {}).items()]
        words = [INPUTS / case["file"], "--json", "--kind", case["kind"], "--columns", *columns]
        if "refusal" in case:
            assert case["file"] in refused("data", "show", *words)
        else:
            assert list(map(json.loads, run("data", "show", *words).out.splitlines())) == case["records"]


def test_show_checks_every_record_and_spells_out_control_characters(tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps({"question": "Q\x1b[2J", "answer": "A"}) + "\n") * 9)
    printed = run("data", "show", tmp_path / "a.jsonl", "--kind", "chat")
    assert printed.out.count("  user: Q\\x1b[2J\n  assistant: A\n") == 5
    assert "9 pairs records" in printed.err
    assert "line 3" in refused("data", "show", INPUTS / "chat_broken_line.jsonl", "--limit", 1)


def test_prepare_writes_hdf5_up_to_the_document_that_reaches_the_limit(pile, tmp_path):
    expected, out = [[*text.encode(), 256] for text in TEXTS], tmp_path / "train.h5"
    assert "Skipped 1 record" in run("data", "prepare", pile, "--out", out, "--tokenizer", "bytes").err
    whole = open_token_file(str(out))
    assert (whole.tokens[:].tolist(), whole.tokenizer, whole.eos_id) == (
        np.concatenate(expected).tolist(),
        "bytes",
        256,
    )
    run("data", "prepare", pile, "--out", out, "--tokenizer", "bpe:300", "--max-tokens", 1)
    first = open_token_file(str(out))
    assert Tokenizer.load(first.tokenizer).decode(first.tokens[:].tolist(), specials=True) == TEXTS[0] + "<|endoftext|>"


def test_prepared_data_trains_as_the_text_does(pile, tmp_path):
    for _ in range(2):  # the second time, the output is in the input folder
        run("data", "prepare", tmp_path, "--out", tmp_path / "prepared", "--tokenizer", "bytes")
    for name, data in [("a", [pile, "--tokenizer", "bytes"]), ("b", [tmp_path / "prepared"])]:
        run("train", "quick", "--model.depth", 1, "--steps", 2, "--out", tmp_path / name, "--data", *data)
    assert_identical(weights(tmp_path / "a"), weights(tmp_path / "b"))
    shown = run("data", "show", pile, "--init", tmp_path / "a").out
    assert f"281 tokens, 280 trained\n[[{TEXTS[2]}<|endoftext|>]]" in shown


@pytest.mark.parametrize("out", ["notes", "notes/mine.txt", "notes/mine.h5"])
def test_prepare_replaces_nothing_but_its_own_output(out, pile, tmp_path):
    (tmp_path / "notes").mkdir()
    for name in ("mine.txt", "mine.h5"):
        (tmp_path / "notes" / name).write_text("mine")
    assert "--out" in refused("data", "prepare", pile, "--out", tmp_path / out, "--tokenizer", "bytes")
    assert [path.read_text() for path in (tmp_path / "notes").iterdir()] == ["mine", "mine"]
