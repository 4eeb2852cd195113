"""From records of text to ids, on all cores. Long texts go in pieces, so one document need not fit in memory."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from treadle.data.read.records import Record
from treadle.data.tokens.special_text import reading_specials, split_at_end_of_text
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError

PIECE_CHARACTERS = 2**14
BATCH_CHARACTERS = 2**20
_BETWEEN_WORDS = re.compile(r"(?<=\S)\s{1,16}(?=\S)")
_GAPS_TRIED = 8
_CHARACTERS_COMPARED = 48
"""On each side of a cut."""


class _Piece(NamedTuple):
    content: str | list[int]
    ends_document: bool
    record: Record


def documents(
    records: Iterable[Record], tokenizer: Tokenizer | None, special_ids: bool = False
) -> Iterator[tuple[list[int], bool, Record]]:
    """Runs of ids in order, each with whether it ends its document, and its record.

    With `special_ids`, text that spells a special token is that token, and the end-of-text token ends a document.
    """
    if special_ids and tokenizer is not None:
        records = split_at_end_of_text(records, tokenizer)
        tokenizer = reading_specials(tokenizer)
    begins_document = True
    for batch, encoded in _encoded(_batches(_pieces(records, tokenizer)), tokenizer):
        for content, ends_document, record in batch:
            if isinstance(content, str):
                assert tokenizer is not None
                ids = next(encoded)
                spells_start = special_ids and ids[: len(tokenizer.start_ids)] == tokenizer.start_ids
                if begins_document and not spells_start:
                    ids = tokenizer.start_ids + ids
                if ends_document and tokenizer.eos_id is not None:
                    ids.append(tokenizer.eos_id)
            else:
                ids = content
            yield ids, ends_document, record
            begins_document = ends_document


def _pieces(records: Iterable[Record], tokenizer: Tokenizer | None) -> Iterator[_Piece]:
    text = ""
    for record in records:
        if record.kind == "ids":
            yield _Piece(record.fields["input_ids"], True, record)
            continue
        if tokenizer is None:
            raise InputError(f"{record.place} is text, and there is no tokenizer. Name one with --tokenizer.")
        text += record.fields["text"]
        start = 0
        while True:
            cut = _safe_cut(text, start + PIECE_CHARACTERS, tokenizer)
            if cut is None:
                break
            yield _Piece(text[start:cut], False, record)
            start = cut
        text = text[start:]
        if not record.continues:
            yield _Piece(text, True, record)
            text = ""


def _safe_cut(text: str, after: int, tokenizer: Tokenizer) -> int | None:
    """A place between words where cutting changes no id. Tokenizers differ in that, so it is tried, not assumed."""
    gaps = _BETWEEN_WORDS.finditer(text, after, len(text) - _CHARACTERS_COMPARED)
    for gap in itertools.islice(gaps, _GAPS_TRIED):
        for cut in gap.span():
            left = text[cut - _CHARACTERS_COMPARED : cut]
            right = text[cut : cut + _CHARACTERS_COMPARED]
            if tokenizer.encode(left) + tokenizer.encode(right) == tokenizer.encode(left + right):
                return cut
    return None


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.content)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch


def _encoded(
    batches: Iterable[list[_Piece]], tokenizer: Tokenizer | None
) -> Iterator[tuple[list[_Piece], Iterator[list[int]]]]:
    """Each batch with the ids of its texts. The library works on the next one while Python reads and writes."""

    def encode(batch: list[_Piece]) -> tuple[list[_Piece], Iterator[list[int]]]:
        if tokenizer is None:
            return batch, iter(())
        texts = [piece.content for piece in batch if isinstance(piece.content, str)]
        return batch, iter(tokenizer.encode_many(texts))

    with ThreadPoolExecutor(2, "tokenize") as threads:
        pending: deque[Future] = deque()
        for batch in batches:
            pending.append(threads.submit(encode, batch))
            if len(pending) > 2:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
