"""Where a long text can be cut, so that its pieces give the ids of the whole. Tokenizers differ, so cuts are tried.

The best cut is between words, where each side can be tokenized alone. Without one, the next piece begins a little
before the cut, and the ids of that overlap are dropped. That also drops a space that a tokenizer adds to each text.
"""

import itertools
import re
from typing import NamedTuple

import numpy as np

from treadle.data.tokens.tokenizer import Tokenizer

PIECE_CHARACTERS = 2**14
LONGEST_PIECE = 2**17
_BETWEEN_WORDS = re.compile(r"(?<=\S)\s{1,16}(?=\S)")
_GAPS_TRIED = 8
_CHARACTERS_COMPARED = 48
"""On each side of a cut between words."""
_OVERLAP = 128
"""More than the longest word that WordPiece spells out."""
_PLACES_TRIED = 32
_LOOK_AHEAD = 2**13
"""More than a token's length, even in a vocabulary that was learned from one letter repeated."""


class Cut(NamedTuple):
    stop: int
    """Where the piece ends."""
    next_start: int
    """Where the next begins."""
    dropped_ids: int = 0
    """How many of the next piece's ids stand for the overlap."""


def encode_in_pieces(text: str, tokenizer: Tokenizer) -> list[int]:
    """As `tokenizer.encode`, which takes a hundred bytes of memory for each byte of a text."""
    ids = []
    last = Cut(0, 0)
    while (cut := find_cut(text, last.next_start, tokenizer)) is not None:
        ids += tokenizer.encode(text[last.next_start : cut.stop])[last.dropped_ids :]
        last = cut
    return ids + tokenizer.encode(text[last.next_start :])[last.dropped_ids :]


def find_cut(text: str, start: int, tokenizer: Tokenizer) -> Cut | None:
    """The end of the piece that begins at `start`. None if the rest of the text is short enough to be one piece."""
    cut = cut_between_words(text, start, tokenizer, before=start + LONGEST_PIECE)
    if cut is not None or len(text) - start <= LONGEST_PIECE + _LOOK_AHEAD:
        return cut
    cut = _cut_between_tokens(text, start + PIECE_CHARACTERS, tokenizer)
    return cut or _cut_in_repetition(text, start, tokenizer)


def cut_between_words(text: str, start: int, tokenizer: Tokenizer, before: int | None = None) -> Cut | None:
    """Without `before`, this is all that 0.1 tried."""
    stop = len(text) - _CHARACTERS_COMPARED
    if before is not None:
        stop = min(stop, before)
    gaps = _BETWEEN_WORDS.finditer(text, start + PIECE_CHARACTERS, stop)
    for gap in itertools.islice(gaps, _GAPS_TRIED):
        for place in gap.span():
            left = text[place - _CHARACTERS_COMPARED : place]
            right = text[place : place + _CHARACTERS_COMPARED]
            if tokenizer.encode(left) + tokenizer.encode(right) == tokenizer.encode(left + right):
                return Cut(place, place)
    return None


def _cut_between_tokens(text: str, after: int, tokenizer: Tokenizer) -> Cut | None:
    """A place where a token ends, and the same ones follow, wherever the text before it begins."""
    for place in range(after, after + _PLACES_TRIED):
        if text[place - _OVERLAP // 4 : place] in text[max(0, place - 4 * _OVERLAP) : place - 1]:
            continue  # the tokens of a repetition depend on where it began
        # Three starts, because many tokenizers count off digits in threes.
        splits = [_split(text, place - _OVERLAP - more, place, place + _OVERLAP, tokenizer) for more in range(3)]
        first = splits[0]
        if first is not None and all(split is not None and split.following == first.following for split in splits):
            return Cut(place, place - _OVERLAP, first.ids_before)
    return None


def _cut_in_repetition(text: str, start: int, tokenizer: Tokenizer) -> Cut:
    """Tokenizes from the piece's own start to see where tokens end, and finds an overlap that gives the same."""
    stop = start + LONGEST_PIECE + _LOOK_AHEAD
    whole = tokenizer.backend.encode(text[start:stop], add_special_tokens=False)
    spans = np.array(whole.offsets, int).reshape(-1, 2) + start  # [N, 2]
    place = start + LONGEST_PIECE
    ends = spans[:-1, 1][spans[:-1, 1] <= spans[1:, 0]]  # tokens may share a character
    late_ends = ends[(place - _LOOK_AHEAD < ends) & (ends <= place)]
    if len(late_ends):
        place = int(late_ends[-1])
    following = whole.ids[int((spans[:, 0] < place).sum()) :]
    for overlap in (*range(_PLACES_TRIED), _OVERLAP):
        split = _split(text, place - overlap, place, stop, tokenizer)
        if split is not None and split.following == following:
            return Cut(place, place - overlap, split.ids_before)
    return Cut(place, place)


class _Split(NamedTuple):
    ids_before: int
    """How many ids come before the place."""
    following: list[int]


def _split(text: str, start: int, place: int, stop: int, tokenizer: Tokenizer) -> _Split | None:
    """None if the text after the place changes the ids of the text before it."""
    before = tokenizer.encode(text[start:place])
    both = tokenizer.encode(text[start:stop])
    if both[: len(before)] != before:
        return None
    return _Split(len(before), both[len(before) :])
