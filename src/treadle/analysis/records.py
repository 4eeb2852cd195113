"""A look at one source: its records as they were understood, and what a user checks before training."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from treadle.data.read.dialogues import pair_as_messages
from treadle.data.read.records import Kind, ReadOptions, Record, read_records
from treadle.data.read.sources import Source
from treadle.data.read.tally import Tally

if TYPE_CHECKING:
    from treadle.analysis.record_tokens import RecordTokenizer, Tokenized


def kinds_to_read(kind: Kind | None) -> tuple[Kind, ...]:
    """None leaves it to detection. Pairs of prompt and answer can be read as chat."""
    if kind is None:
        return ()
    if kind == "chat":
        return ("chat", "pairs")
    return (kind,)


class Survey:
    """Reads a source to its end, once, and keeps the counts."""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self.source = source
        self.options = options.for_source(source)
        self.tally = Tally()
        self.kinds: Counter[str] = Counter()
        self.lengths: Counter[int] = Counter()
        """How many examples have each length in tokens."""
        self.targets = 0

    def records(self) -> Iterator[Record]:
        """Of a text that comes in pieces, only the first piece."""
        is_first_piece = True
        for record in self._counted():
            if is_first_piece:
                yield record
            is_first_piece = not record.continues

    def tokenized(self, tokenizer: "RecordTokenizer") -> Iterator["Tokenized"]:
        from treadle.data.tokens.special_text import counting_specials

        for item in tokenizer.tokenize(counting_specials(self._counted(), tokenizer.tokenizer, self.tally)):
            self.lengths.update(item.lengths)
            self.targets += item.targets
            yield item

    def _counted(self) -> Iterable[Record]:
        for record in read_records(self.source.files, self.options, self.tally):
            if not record.continues:
                self.kinds[record.kind] += 1
            yield record


def as_chat(record: Record) -> Record:
    if record.kind != "pairs":
        return record
    return dataclasses.replace(record, kind="chat", fields={"messages": pair_as_messages(record.fields)})
