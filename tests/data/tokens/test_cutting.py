"""Text without whitespace is tokenized in pieces of bounded size, to the ids of the whole."""

import random

import pytest
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers

from treadle.data.read.records import ReadOptions, Record, read_records
from treadle.data.tokens import cutting
from treadle.data.tokens.encode import TextEncoder, documents
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.recipes.encoder.special_tokens import SPECIALS, TruncatingTokenizer, add_cls_sep
from treadle.settings.limits import MOST_EXAMPLE_CHARACTERS

from support import story, write_jsonl

DRAW = random.Random(0)
LENGTH = 6000
TEXTS = {
    "Chinese": "".join(DRAW.choices(["日本", "語", "の文", "。", "織物", "河", "、"], k=LENGTH)),
    "commas": ",".join(story(200).split()),
    "one letter": "x," + "a" * LENGTH,
    "a period": "abcde" * (LENGTH // 5),
    "digits": "".join(DRAW.choices("0123456789", k=LENGTH)),
    "bases": "".join(DRAW.choices("ACGT", k=LENGTH)),
    "blank": "a" + " " * LENGTH + "b",
    "words": story(200),
}


def learned(kind):
    backend = tokenizers.Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=500, max_token_length=16, show_progress=False)
    if kind == "prefix space":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "digits in threes":
        words = pre_tokenizers.Split(Regex(r"\p{N}{1,3}|.?\p{L}+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif kind == "llama 2":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "word pieces":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(vocab_size=500, special_tokens=["[UNK]"], show_progress=False)
    backend.train_from_iterator([text[:600] for text in TEXTS.values()], trainer)
    return Tokenizer(backend, {}, kind)


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_CHARACTERS", 500)
    monkeypatch.setattr(cutting, "LONGEST_PIECE", 1000)
    monkeypatch.setattr(cutting, "_LOOK_AHEAD", 200)


@pytest.mark.parametrize("kind", ["bytes", "prefix space", "digits in threes", "llama 2", "word pieces"])
def test_pieces_are_short_and_give_the_ids_of_the_whole(kind, short_pieces):
    tokenizer = Tokenizer.of_bytes({}) if kind == "bytes" else learned(kind)
    for name, text in TEXTS.items():
        records = [Record("text", {"text": text[:2501]}, continues=True), Record("text", {"text": text[2501:]})]
        assert max(len(piece.content) for piece in TextEncoder(tokenizer, ReadOptions()).pieces(records)) <= 1200, name
        ids = [token for run in documents(records, tokenizer, ReadOptions()) for token in run.ids]
        assert ids == cutting.encode_in_pieces(text, tokenizer) == tokenizer.encode(text), name


def test_a_run_of_the_release_cuts_only_between_words(short_pieces):
    encoder = TextEncoder(Tokenizer.of_bytes(), ReadOptions(reader_version=1))
    assert [piece.content for piece in encoder.pieces([Record("text", {"text": TEXTS["bases"]})])] == [TEXTS["bases"]]


def test_a_huge_example_is_skipped_and_counted(tmp_path, capsys):
    records = [
        {"context": text, "prompt": "Who?", "target": "Ann"} for text in ("Ann ran.", "a" * MOST_EXAMPLE_CHARACTERS)
    ]
    data = write_jsonl(tmp_path / "contexts.jsonl", records)
    assert len(list(read_records([str(data)], ReadOptions()))) == 1
    assert "too long for an example (the first: " in capsys.readouterr().err
    assert len(list(read_records([str(data)], ReadOptions(reader_version=1)))) == 2


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_classifier_cuts_a_long_text_as_if_it_had_tokenized_all_of_it(side, monkeypatch):
    monkeypatch.setattr("treadle.recipes.encoder.special_tokens._SHORTEN_ABOVE", 0)
    tokenizer = add_cls_sep(Tokenizer.learn([story()], 300, SPECIALS))
    tokenizer.config["truncation_side"] = side
    texts = [story(), (story(), "A miller")]
    got = TruncatingTokenizer(tokenizer, 32).encode(texts)
    tokenizer.backend.enable_truncation(32, direction=side)
    assert got == [(encoding.ids, True) for encoding in tokenizer.backend.encode_batch(texts)]
