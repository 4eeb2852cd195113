"""Text as it is drawn: whole characters, broken ones, and stop strings."""

import pytest
import tokenizers
from tokenizers import decoders

from treadle.data.tokens.tokenizer import Tokenizer
from treadle.generate.text import TextStream

PIECES = ["<unk>", "▁", "▁a", "z", *(f"<0x{byte:02X}>" for byte in range(256))]


def byte_fallback():
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(PIECES)}, [], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend, {}, "pieces")


def raw(data):
    return [4 + byte for byte in data]


def pieces(tokenizer, ids, **options):
    stream = TextStream(tokenizer, **options)
    given = []
    for token in ids:
        given.append(stream.add(token))
        if stream.stopped:
            break
    return [piece for piece in [*given, stream.finish()] if piece]


def test_half_a_character_spoils_nothing_else():
    ids = [*raw("茶".encode()), *raw("米".encode()[:1]), 3, 2, *raw("米".encode()[:2])]
    assert pieces(byte_fallback(), ids) == ["茶", "\ufffdz", " a", "\ufffd\ufffd"]


def test_the_prompt_decides_the_first_space_and_is_not_repeated():
    assert pieces(byte_fallback(), [2, 1, 2]) == ["a", " ", " a"]
    assert pieces(byte_fallback(), [2], after=[3]) == [" a"]
    assert pieces(byte_fallback(), [*raw("茶".encode()), 2], after=raw("米米米".encode())) == ["茶", " a"]


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(["END"], "a ENé "), (["ND b", "END b c"], "a ENé E"), (["é"], "a EN"), (["bx"], "a ENé END b")],
)
def test_a_stop_string_is_never_given_out_and_its_mere_beginning_is(stop, expected):
    assert "".join(pieces(Tokenizer.of_bytes(), "a ENé END b".encode(), stop=stop)) == expected
