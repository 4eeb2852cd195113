"""Records of a known kind from files as people save them. What is left out is counted, and what is wrong refused."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.data.read import formats, tables
from treadle.data.read.decoding import MAX_RECORD, Malformed, too_long
from treadle.data.read.json_files import json_rows
from treadle.data.read.kinds import (
    NEEDS,
    NORMALISE,
    Columns,
    Fields,
    Kind,
    NothingToLearn,
    expected,
    rows_within,
    unrecognised,
)
from treadle.errors import InputError, notice

__all__ = ["Kind", "ReadOptions", "Record", "Tally", "detect_kind", "is_fasta", "read_records"]


@dataclass(frozen=True)
class ReadOptions:
    kinds: tuple[Kind, ...] = ()
    """What the caller accepts, in order of preference; any kind if empty."""
    columns: tuple[str, ...] = ()
    encoding: str | None = None
    skip_bad_records: bool = False
    labels_optional: bool = False
    """A labelled record may then lack "label", and plain text gives one for each line."""
    pieces: bool = False
    """A plain text file then comes a few MB at a time, and may be larger than memory."""

    @staticmethod
    def of(settings: Any, *kinds: Kind, **more: Any) -> "ReadOptions":
        return ReadOptions(kinds, tuple(settings.columns), settings.encoding, settings.skip_bad_records, **more)


@dataclass
class Record:
    kind: Kind
    fields: dict[str, Any]
    path: str = ""
    line: int = 1
    id: str | None = None
    split: str | None = None
    group: str | None = None
    """Records of one group, such as the paragraphs of an article, belong on one side of a split."""
    raw: Any = None
    """The row as it is stored."""
    continues: bool = False
    """The next record is the next piece of the same text."""

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"


@dataclass
class Tally:
    read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """How many records were left out for each reason."""
    first: dict[str, str] = field(default_factory=dict)
    """Where each reason first arose."""

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self.first.setdefault(reason, place)

    def __str__(self) -> str:
        return "; ".join(
            f"{count:,} record{'s' * (count > 1)} with {reason} (the first: {self.first[reason]})"
            for reason, count in self.skipped.items()
        )


def read_records(files: Sequence[str], options: ReadOptions, tally: Tally | None = None) -> Iterator[Record]:
    """Streams the files' records in order, then tells the user what was skipped."""
    tally = Tally() if tally is None else tally
    before, columns = tally.read, Columns(options.columns)
    for path in map(str, files):
        for record in _FileReader(path, options, columns, tally).records():
            tally.read += not record.continues
            yield record
    if tally.read == before:
        names = ", ".join(map(str, files[:3])) + ", ..." * (len(files) > 3)
        if set(tally.skipped) <= {"an empty file"}:
            raise InputError(f"{names}: the file is empty, or has a header and no records. Give one that holds data.")
        raise InputError(f"{names}: nothing is left to use after skipping {tally}. Check that this is the right data.")
    if tally.skipped:
        notice(f"Skipped {tally}.")


def detect_kind(path: str, options: ReadOptions) -> Kind:
    """That of the file's first record."""
    return next(read_records([path], dataclasses.replace(options, pieces=True))).kind


def is_fasta(path: str) -> bool:
    try:
        return formats.format_of(str(path)) == "fasta"
    except InputError:  # reading it will say what is wrong
        return False


class _FileReader:
    def __init__(self, path: str, options: ReadOptions, columns: Columns, tally: Tally) -> None:
        self.path, self.options, self.columns, self.tally = path, options, columns, tally
        self.kinds = options.kinds or tuple(NEEDS)
        self.needs = NEEDS | ({"labelled": (("text",),)} if options.labels_optional else {})

    def records(self) -> Iterator[Record]:
        path, encoding = self.path, self.options.encoding
        stored_as = formats.format_of(path, encoding)
        if stored_as == "text" and "text" in self.kinds:
            yield from self.plain_text()
            return
        if stored_as == "parquet":
            rows = tables.parquet_rows(path, self.recognise)
        elif stored_as == "json":
            rows = json_rows(path, encoding)
        elif stored_as == "fasta":
            rows = formats.fasta_rows(path, encoding)
        elif stored_as == "table" or not tables.is_prose(path, encoding, self.recognise):
            rows = tables.table_rows(path, encoding, self.recognise)
        elif self.options.labels_optional and "labelled" in self.kinds:
            rows, self.columns = formats.line_rows(path, encoding), Columns(())
        else:
            raise InputError(
                f"{path} is plain text, and a record here needs {expected(self.kinds)}. "
                "Give JSON lines or a table with those fields, or say which is which with --columns."
            )
        empty = True
        for line, stored in rows:
            for row in rows_within(stored):
                empty = False
                try:
                    yield self.record(row, line)
                except NothingToLearn as lack:
                    self.tally.skip(str(lack), f"{path}, line {line}")
                except Malformed as problem:
                    if not self.options.skip_bad_records:
                        way_on = ", or pass over such records with --skip-bad-records" * ("--" not in str(problem))
                        raise InputError(f"{path}, line {line}: {problem}{way_on}.") from None
                    self.tally.skip("an error", f"{path}, line {line}: {problem}")
        if empty:
            self.tally.skip("an empty file", path)

    def plain_text(self) -> Iterator[Record]:
        pieces = formats.text_pieces(self.path, self.options.encoding)
        whole, length = [], 0
        for (line, text), (_, following) in itertools.pairwise(itertools.chain(pieces, [(0, "")])):
            if not (length or following or text.strip()):
                break
            length += len(text)
            if self.options.pieces:
                yield Record("text", {"text": text}, self.path, line, continues=bool(following))
            elif length > MAX_RECORD:
                raise too_long(self.path)
            else:
                whole.append(text)
        if whole:
            yield Record("text", {"text": "".join(whole)}, self.path)
        if not length:
            self.tally.skip("an empty file", self.path)

    def kind_of(self, found: Fields) -> Kind | None:
        # --columns holds for every file of a run, so it must fit all but those whose kind leaves no doubt.
        fits = self.columns.given.keys() <= found.keys()
        kinds = (kind for kind in self.kinds if fits or kind in ("chat", "ids"))
        return next((kind for kind in kinds if any(found.keys() >= set(needs) for needs in self.needs[kind])), None)

    def recognise(self, names: Sequence[str]) -> list[str]:
        found = self.columns.find(tuple({name.strip().casefold(): name for name in names}.values()))
        return list(dict.fromkeys(found.values())) if self.kind_of(found) else []

    def record(self, row: Any, line: int) -> Record:
        if isinstance(row, Malformed):
            raise row
        if not isinstance(row, dict):
            raise Malformed(f'a record is a JSON object such as {{"text": ...}}, not {row!r:.40}. Mend it')
        reached = self.columns.reach_into(row)
        names = self.columns.find(tuple(reached))
        values = {name: reached[stored] for name, stored in names.items()}
        kind = self.kind_of(values)
        if kind is None:
            raise unrecognised(list(reached), values, self.columns, self.kinds)
        # A file holds one kind, so that a row which has lost a field is not taken for another kind.
        dialogues = ("chat", "pairs")
        self.kinds = tuple(k for k in self.kinds if k == kind or (k in dialogues and kind in dialogues))
        if self.options.labels_optional and values.get("label") in (None, ""):
            values.pop("label", None)
        if kind == "pairs" and names["prompt"].strip().casefold() != "instruction":
            values.pop("context", None)  # only beside an instruction is it known to be part of the prompt
        fields = NORMALISE[kind](values)
        if kind == "pairs" and "messages" in fields:
            kind = "chat"
            if kind not in self.kinds:
                raise Malformed("a pair cannot hold a system prompt or messages. Read the file as chat")
        if kind == "contexts":
            answered = [item for item in fields["fields"] if item["target"]]
            for _ in range(len(fields["fields"]) - len(answered)):
                self.tally.skip("no target", f"{self.path}, line {line}")
            fields["fields"] = answered
        notes = {key: str(values[key]) for key in ("id", "split", "group") if values.get(key) not in (None, "")}
        return Record(kind, fields, self.path, line, notes.get("id"), notes.get("split"), notes.get("group"), row)
