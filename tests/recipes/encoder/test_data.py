""".bin files, packing, masking and the held-out part."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.packing import DocumentRows
from treadle.data.tokens.token_files import write_bin
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.recipes.encoder import bin_files
from treadle.recipes.encoder.holdout import stratified
from treadle.recipes.encoder.masking import Masker

from support import job, refused, run, story, write_jsonl
from support.encoder import CLS, IDS, MASK, SEP, SHAPE, documents, packed, tickets, write_csv

TINY = {"model": SHAPE | IDS, "holdout": 0}
MARK = 65535


def bin_file(path, *ids):
    write_bin(path, np.concatenate(ids))
    return path


def real_tokens(batch):
    return batch.tokens[batch.real].tolist()


def test_a_shards_bytes(tmp_path):
    bin_files.write_bin_files([[CLS, 7, 8, 9, SEP]], tmp_path, "web_train")
    stored = (tmp_path / "web_train_000000.bin").read_bytes()
    assert len(stored) == 1034 and stored[:12].hex(" ") == "88 d8 34 01 01 00 00 00 05 00 00 00"
    assert stored[12:] == bytes(1012) + bytes([0, 0, 7, 0, 8, 0, 9, 0, 1, 0])


def test_a_new_shard_begins_before_a_document_that_would_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(bin_files, "FILE_TOKENS", 10)
    assert bin_files.write_bin_files(documents([5, 5, 6, 5]), tmp_path, "a") == 21
    assert [len(bin_files.open_bin(str(path))) for path in sorted(tmp_path.iterdir())] == [10, 6, 5]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda b: b"\1" + b[1:], "magic"),
        (lambda b: b"\1" + b[1:40] + b"\7" + b[41:], "magic"),
        (lambda b: b[1024:], "magic"),
        (lambda b: b[:4] + b"\2" + b[5:], "version"),
        (lambda b: b[:-2], "size"),
        (lambda b: b + b"\0\0", "size"),
        (lambda b: b[:1026] + b"\0\1" + b[1028:], "token 1: the id 256 is outside"),
        (lambda b: b[:1024] + b"\5" + b[1025:], "begins with CLS"),
    ],
)
def test_a_broken_shard_is_refused(tmp_path, damage, cause):
    path = bin_file(tmp_path / "a.bin", *documents([5, 6]))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"a\.bin.*{cause}"):
        job("encoder", data=path, **TINY)


def test_unused_header_words_are_ignored_and_a_pattern_must_match(tmp_path):
    path = bin_file(tmp_path / "a.bin", *documents([5, 6]))
    path.write_bytes(path.read_bytes()[:40] + b"\7" + path.read_bytes()[41:])
    assert bin_files.read_bin(str(path), CLS, 256).lengths.tolist() == [5, 6]
    assert "b_*.bin: no file matches" in refused("train", "encoder", "--data", tmp_path / "b_*.bin")


def test_labels_are_taken_out_even_when_they_equal_cls(tmp_path):
    path = bin_file(
        tmp_path / "a.bin", [CLS, CLS, MARK, 7, SEP], [CLS, 2, MARK, 8, SEP, 9, SEP], [CLS, MARK, MARK, 5, SEP]
    )
    batch = DocumentRows(bin_files.read_bin(str(path), CLS, 256), 12).take(np.arange(1))
    assert real_tokens(batch) == [CLS, 7, SEP, CLS, 8, SEP, 9, SEP, CLS, 5, SEP]
    assert batch.weights[0].nonzero()[:, 0].tolist() == [0, 3] and batch.targets[0, [0, 3]].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([CLS, 1, 7, 8, SEP], "token 10: the document has no label"),
        ([CLS, 1], "token 10: the document has no label"),
        ([CLS, 3, MARK, 8, SEP], "token 10: the label '3'"),
        ([CLS, MARK, MARK, 8, SEP], "token 10: the text has no label"),
        ([CLS, 1, MARK, *[8] * 15, SEP], "token 10: the document has 17 tokens"),
        ([CLS, 1, MARK, MARK, SEP], "token 13: the id 65535"),
    ],
)
def test_a_broken_labelled_shard_is_refused(tmp_path, document, cause):
    path = bin_file(tmp_path / "a.bin", [CLS, 0, MARK, 7, SEP], [CLS, 1, MARK, 7, SEP], document)
    with pytest.raises(InputError, match=rf"a\.bin, {cause}"):
        job("classifier", data=path, num_labels=3, seq_len=16, **TINY)


def test_packing():
    assert packed(documents([5] * 6), 16).real.sum(1).tolist() == [15, 15]
    assert packed(documents([5] * 6), 15).real.tolist() == [[True] * 15] * 2
    assert packed(documents([33]), 16).real.sum(1).tolist() == [11, 11, 11]
    assert packed(documents([3, 35, 3, 9, 9, 3]), 16).real.sum(1).tolist() == [3, 12, 12, 11, 12, 12]


@given(st.lists(st.integers(2, 40), min_size=1, max_size=12), st.integers(1, 20))
def test_packing_keeps_every_token_in_order(lengths, seq_len):
    batch = packed(ids := documents(lengths), seq_len)
    assert real_tokens(batch) == [token for document in ids for token in document]
    assert batch.documents[batch.tokens.eq(CLS) & batch.real].numel() == len(ids)
    assert not batch.positions[batch.tokens == CLS].any()


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_has_every_token_once_on_any_number_of_ranks(tmp_path, shuffle):
    ids = documents([5, 9, 33, 4, 16, 7, 3, 12, 6, 20, 5])
    for number in range(3):
        bin_file(tmp_path / f"a_{number}.bin", *ids[4 * number : 4 * number + 4])
    made = job("encoder", data=tmp_path / "*.bin", seq_len=16, batch_rows=5, max_epochs=1, shuffle=shuffle, **TINY)
    seen = {}
    for ranks in (1, 2, 3):
        shares = [
            (s, n) for s in range(made.steps) for n in np.array_split(range(made.stream.size(s)), ranks) if len(n)
        ]
        batches = [made.stream.rows(step, rows[0], rows[-1] + 1) for step, rows in shares]
        seen[ranks] = [[t for b in batches for t in part(b)[b.real].tolist()] for part in (masked, unmasked)]
    want = [token for document in ids for token in document]
    assert seen[1] == seen[2] == seen[3] and Counter(seen[1][1]) == Counter(want)
    assert (seen[1][1] == want) != shuffle


def masked(batch):
    return batch.tokens


def unmasked(batch):
    return batch.targets


def test_masking():
    batch = packed(documents([1002] * 1000), 1010)
    before, masker = batch.tokens.clone(), Masker(MASK, {0, 1, 2, 200}, 256)
    made = masker(batch, 0.2, 0.09, [(0, row) for row in range(1000)])
    ordinary, targets = batch.real & (before > 3) & (before != 200), made.weights > 0
    replaced = (made.tokens != before) & (made.tokens != MASK)
    shares = [float(chosen.sum() / ordinary.sum()) for chosen in (targets, made.tokens == MASK, replaced)]
    assert shares == pytest.approx([0.38, 0.20, 0.09], abs=0.003)
    assert not (targets & ~ordinary).any() and torch.equal(made.tokens[~targets], before[~targets])
    assert set(made.tokens[replaced].tolist()) == set(range(4, 256)) - {200}
    assert torch.equal(made.targets, before) and torch.equal(batch.tokens, before) and not batch.weights.any()


def test_masks_follow_the_seed_the_step_and_the_row(tmp_path):
    path = bin_file(tmp_path / "a.bin", *documents([64]))
    streams = [job("encoder", data=path, seq_len=64, steps=3, seed=seed, **TINY).stream for seed in (0, 1)]
    rows = [tuple(row) for stream in streams for step in (0, 1) for row in stream.rows(step, 0, 2).weights.tolist()]
    assert len(set(rows)) == 8


def test_held_out_documents_are_not_trained_on_and_do_not_follow_the_seed(tmp_path):
    path = bin_file(tmp_path / "a.bin", *documents([16] * 100))
    jobs = [job("encoder-laptop", data=path, seq_len=16, batch_rows=8, seed=seed, model=SHAPE | IDS) for seed in (0, 1)]
    first, second = (made.evaluations[0].sets["a"].take(np.arange(5)) for made in jobs)
    assert torch.equal(first.tokens, second.tokens)
    trained = {tuple(row) for step in range(12) for row in jobs[0].stream.rows(step, 0, 8).targets.tolist()}
    assert len(trained) == 95 and not trained & set(map(tuple, first.targets.tolist()))


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.sampled_from([0.05, 0.1, 0.5, 1.0]))
def test_the_held_out_part_is_stratified(sizes, share):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    held = np.bincount(labels, stratified(labels, share))
    assert (held < sizes).all() and (abs(held - share * np.array(sizes)) <= 1 + 1e-9).all()


def test_fasta_has_a_token_a_residue(tmp_path):
    (tmp_path / "p.fasta").write_text(">a\nMKV\nlaw\n>b\nGGU*\n")
    made = job("encoder", data=tmp_path / "p.fasta", model=SHAPE, holdout=0, seq_len=16, steps=1, shuffle=False)
    batch = made.stream.rows(0, 0, 1)
    tokens = [made.tokenizer.backend.id_to_token(token) for token in batch.targets[batch.real].tolist()]
    assert tokens == ["[CLS]", *"MKVLAW", "[SEP]", "[CLS]", *"GGU", "[SEP]"]
    (tmp_path / "bare.fasta").write_text("MKVLAW\nGGU\n")
    assert "bare.fasta, line 1" in refused("train", "encoder-laptop", "--data", tmp_path / "bare.fasta")


def test_pretraining_reads_both_texts_of_a_pair(tmp_path):
    data = write_csv(tmp_path / "a.csv", [("ab", "c", "x")], ("premise", "hypothesis", "label"))
    made = job("encoder-laptop", data=data, tokenizer="bytes", holdout=0)
    assert made.tokenizer.decode(made.stream.rows(0, 0, 1).targets[0, :6].tolist(), True) == "[CLS]ab[SEP]c[SEP]"


def prepare(data, out, *flags):
    run("data", "prepare", data, "--out", out, "--format", "bin", *flags)
    return [token for path in sorted(out.glob("*.bin")) for token in bin_files.open_bin(str(path))[:].tolist()]


def test_the_writer_frames_texts_and_pairs(tmp_path):
    cls, sep = 256, 257
    texts = write_jsonl(tmp_path / "t.jsonl", [{"text": "[SEP]"}, {"text": "a" * 70_000}])
    ids = prepare(texts, tmp_path / "t", "--tokenizer", "bytes")
    assert ids == [cls, *b"[SEP]", sep, cls, *b"a" * 65_534, sep]
    pairs = [{"text": "a", "text_pair": "b", "label": 2}, {"text": "c", "label": -1}]
    ids = prepare(write_jsonl(tmp_path / "p.jsonl", pairs), tmp_path / "p", "--tokenizer", "bytes")
    assert ids == [cls, 2, MARK, *b"a", sep, *b"b", sep, cls, MARK, MARK, *b"c", sep]


def test_the_writer_loses_none_of_a_book(tmp_path):
    (tmp_path / "book.txt").write_text(text := story(2500), encoding="utf-8")
    ids = prepare(tmp_path / "book.txt", tmp_path / "out", "--tokenizer", "bytes")
    assert len(ids) > 2**16 and bytes(token for token in ids if token < 256).decode() == text


def test_the_writer_refuses_wide_ids_and_foreign_folders(tmp_path):
    wide = Tokenizer.of_bytes({f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "mask")})
    stored = json.loads(wide.backend.to_str())
    stored["model"]["vocab"] |= {f"w{n}": n for n in range(256, 65_536)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    words = ["data", "prepare", write_jsonl(tmp_path / "t.jsonl", [{"text": "a"}]), "--format", "bin", "--out"]
    assert "65,534" in refused(*words, tmp_path / "out", "--tokenizer", tmp_path)
    assert "is not a folder of shards" in refused(*words, tmp_path)


def test_shards_give_the_rows_that_their_table_gives(tmp_path):
    data, out = write_csv(tmp_path / "a.csv", tickets()), tmp_path / "shards"
    prepare(data, out)
    prepare(write_csv(tmp_path / "b.csv", [("my parcel", "delivery")]), out, "--split", "val")
    direct = job("classifier", data=data, eval_data=tmp_path / "b.csv")
    sharded = job("classifier", data=out / "*_train_*.bin", eval_data=f"b={out}/*_val_*.bin")
    assert sharded.model.labels == direct.model.labels == ("billing", "delivery", "login")
    for read in (lambda j: j.stream.rows(0, 0, 1), lambda j: j.evaluations[0].sets["b"].take(np.arange(1))):
        assert all(torch.equal(getattr(read(direct), n), getattr(read(sharded), n)) for n in ("tokens", "targets"))
    whole = job("classifier", data=out, holdout=0.5)
    assert (whole.facts["examples"], len(whole.evaluations[0].sets["shards"])) == (sharded.facts["examples"], 1)


def test_the_splits_of_one_file_do_not_share_what_is_cached_of_them(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.storage.cache.QUICK_TOKENS", 0)
    ids = [[CLS, 10 + n, 7, SEP] for n in range(8)]
    records = [{"input_ids": document, "split": "train"} for document in ids[:6]]
    records += [{"input_ids": document, "split": "val"} for document in ids[5:]]
    data = write_jsonl(tmp_path / "splits.jsonl", records)
    built = job("encoder-laptop", data=data, model=SHAPE | IDS, steps=1)
    rows = built.stream.source.data
    trained = real_tokens(rows.take(np.arange(len(rows))))
    assert sorted(trained[1::4]) == [10, 11, 12, 13, 14]  # 15 is also held out
