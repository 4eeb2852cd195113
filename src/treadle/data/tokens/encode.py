"""From records of text to ids, on all cores. Long texts go in pieces, so one document need not fit in memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from treadle.data.read.records import ReadOptions, Record
from treadle.data.tokens.cutting import cut_between_words, find_cut
from treadle.data.tokens.special_text import reading_specials, split_at_end_of_text
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError

BATCH_CHARACTERS = 2**20


class Piece(NamedTuple):
    """All or some of a document. Its ids do not depend on other pieces."""

    content: str | list[int]
    record: Record
    begins_document: bool = True
    ends_document: bool = True
    dropped_ids: int = 0
    """So many of its first ids belong to the piece before it."""


class EncodedPiece(NamedTuple):
    ids: list[int]
    ends_document: bool
    record: Record


def documents(records: Iterable[Record], tokenizer: Tokenizer | None, options: ReadOptions) -> Iterator[EncodedPiece]:
    """The ids of each record. Those of a long text come in several pieces."""
    encoder = TextEncoder(tokenizer, options)
    for batch in encoder.batches(encoder.pieces(records)):
        yield from batch


class TextEncoder:
    """With `options.special_ids`, text that spells a special token is that token, and end-of-text ends a document."""

    def __init__(self, tokenizer: Tokenizer | None, options: ReadOptions) -> None:
        self.special_ids = options.special_ids
        if self.special_ids and tokenizer is not None:
            tokenizer = reading_specials(tokenizer)
        self.tokenizer = tokenizer
        # In rare texts the other cuts change an id, and a stopped run must keep its own.
        self.find_cut = cut_between_words if options.reader_version == 1 else find_cut

    def pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        """Cuts long texts. A plain file comes as several records, which are joined first."""
        if self.special_ids and self.tokenizer is not None:
            records = split_at_end_of_text(records, self.tokenizer)
        text = ""
        begins_document = True
        dropped_ids = 0
        for record in records:
            if record.kind == "ids":
                yield Piece(record.fields["input_ids"], record)
                continue
            if self.tokenizer is None:
                raise InputError(f"{record.place} is text, and there is no tokenizer. Name one with --tokenizer.")
            text += record.fields["text"]
            start = 0
            while (cut := self.find_cut(text, start, self.tokenizer)) is not None:
                yield Piece(text[start : cut.stop], record, begins_document, False, dropped_ids)
                start = cut.next_start
                begins_document = False
                dropped_ids = cut.dropped_ids
            text = text[start:]
            if not record.continues:
                yield Piece(text, record, begins_document, True, dropped_ids)
                text = ""
                begins_document = True
                dropped_ids = 0

    def batches(self, pieces: Iterable[Piece]) -> Iterator[list[EncodedPiece]]:
        """The pieces' ids, in order. The library works on the next batch while Python reads and writes."""
        with ThreadPoolExecutor(2, "tokenize") as threads:
            pending: deque[Future[list[EncodedPiece]]] = deque()
            for batch in _in_batches(pieces):
                pending.append(threads.submit(self._encode, batch))
                if len(pending) > 2:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()

    def _encode(self, batch: list[Piece]) -> list[EncodedPiece]:
        texts = [piece.content for piece in batch if isinstance(piece.content, str)]
        encoded = iter(self.tokenizer.encode_many(texts) if self.tokenizer else ())
        encoded_pieces = []
        for piece in batch:
            if isinstance(piece.content, str):
                ids = self._with_special_ids(piece, next(encoded))
            else:
                ids = piece.content
            encoded_pieces.append(EncodedPiece(ids, piece.ends_document, piece.record))
        return encoded_pieces

    def _with_special_ids(self, piece: Piece, ids: list[int]) -> list[int]:
        """Drops the overlap with the piece before, and adds the ids that begin and end a document."""
        assert self.tokenizer is not None
        start_ids = self.tokenizer.start_ids
        del ids[: piece.dropped_ids]
        spells_start = self.special_ids and ids[: len(start_ids)] == start_ids
        if piece.begins_document and not spells_start:
            ids = start_ids + ids
        if piece.ends_document and self.tokenizer.eos_id is not None:
            ids.append(self.tokenizer.eos_id)
        return ids


def _in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.content)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
