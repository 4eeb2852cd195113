"""A look at data: its first records as they were understood, and how many there are of each kind."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from treadle.data.read.records import Kind, ReadOptions, Record, read_records


def kinds_to_read(kind: Kind | None) -> tuple[Kind, ...]:
    """None leaves it to detection. Pairs of prompt and answer can be read as chat."""
    if kind is None:
        return ()
    if kind == "chat":
        return ("chat", "pairs")
    return (kind,)


class FirstRecords:
    """Gives the first `limit` records, or with None all. It reads on to the end, to check and count the rest."""

    def __init__(self, files: Sequence[str], options: ReadOptions, limit: int | None, as_chat: bool) -> None:
        self.files = files
        self.options = options
        self.limit = limit
        self.as_chat = as_chat
        self.counts: Counter[str] = Counter()
        """By kind, of the records read so far."""

    def __iter__(self) -> Iterator[Record]:
        self.counts.clear()
        is_first_piece = True  # a long text comes in pieces
        for record in read_records(self.files, self.options):
            if is_first_piece:
                self.counts[record.kind] += 1
                if self.limit is None or self.counts.total() <= self.limit:
                    yield self._converted(record)
            is_first_piece = not record.continues

    def _converted(self, record: Record) -> Record:
        if not self.as_chat or record.kind != "pairs":
            return record
        messages = [
            {"role": "user", "content": record.fields["prompt"]},
            {"role": "assistant", "content": record.fields["answer"]},
        ]
        return dataclasses.replace(record, kind="chat", fields={"messages": messages})
