"""Records of a known kind from files as people save them. What is left out is counted, and what is wrong refused."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.data.read import formats, tables
from treadle.data.read.decoding import MAX_RECORD, Malformed, NumberedRows, too_long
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

_DIALOGUES = ("chat", "pairs")
"""The kinds that one file may mix."""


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
        parts = []
        for reason, count in self.skipped.items():
            noun = "records" if count > 1 else "record"
            parts.append(f"{count:,} {noun} with {reason} (the first: {self.first[reason]})")
        return "; ".join(parts)


def read_records(files: Sequence[str], options: ReadOptions, tally: Tally | None = None) -> Iterator[Record]:
    """Streams the files' records in order, then tells the user what was skipped."""
    if tally is None:
        tally = Tally()
    read_before = tally.read
    columns = Columns(options.columns)
    for path in map(str, files):
        for record in _FileReader(path, options, columns, tally).records():
            if not record.continues:
                tally.read += 1
            yield record
    if tally.read == read_before:
        names = ", ".join(map(str, files[:3]))
        if len(files) > 3:
            names += ", ..."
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
        self.path = path
        self.options = options
        self.columns = columns
        self.tally = tally
        self.kinds = options.kinds or tuple(NEEDS)
        self.needs = dict(NEEDS)
        if options.labels_optional:
            self.needs["labelled"] = (("text",),)

    def records(self) -> Iterator[Record]:
        file_format = formats.format_of(self.path, self.options.encoding)
        if file_format == "text" and "text" in self.kinds:
            yield from self.plain_text()
            return
        empty = True
        for line, outer_row in self.rows(file_format):
            for row in rows_within(outer_row):
                empty = False
                try:
                    yield self.record(row, line)
                except NothingToLearn as lack:
                    self.tally.skip(str(lack), f"{self.path}, line {line}")
                except Malformed as problem:
                    self.skip_or_refuse(problem, line)
        if empty:
            self.tally.skip("an empty file", self.path)

    def rows(self, file_format: formats.Format) -> NumberedRows:
        path = self.path
        encoding = self.options.encoding
        if file_format == "parquet":
            return tables.parquet_rows(path, self.recognise)
        if file_format == "json":
            return json_rows(path, encoding)
        if file_format == "fasta":
            return formats.fasta_rows(path, encoding)
        if file_format == "table" or not tables.is_prose(path, encoding, self.recognise):
            return tables.table_rows(path, encoding, self.recognise)
        if self.options.labels_optional and "labelled" in self.kinds:
            self.columns = Columns(())  # bare lines have no columns for --columns to name
            return formats.line_rows(path, encoding)
        raise InputError(
            f"{path} is plain text, and a record here needs {expected(self.kinds)}. "
            "Give JSON lines or a table with those fields, or say which is which with --columns."
        )

    def skip_or_refuse(self, problem: Malformed, line: int) -> None:
        message = f"{self.path}, line {line}: {problem}"
        if self.options.skip_bad_records:
            self.tally.skip("an error", message)
            return
        if "--" not in str(problem):  # else it already names the flag that mends it
            message += ", or pass over such records with --skip-bad-records"
        raise InputError(f"{message}.") from None

    def plain_text(self) -> Iterator[Record]:
        pieces = formats.text_pieces(self.path, self.options.encoding)
        end = (0, "")
        texts = []
        length = 0
        for (line, text), (_, next_text) in itertools.pairwise(itertools.chain(pieces, [end])):
            is_whole_file = length == 0 and not next_text
            if is_whole_file and not text.strip():
                break
            length += len(text)
            if self.options.pieces:
                yield Record("text", {"text": text}, self.path, line, continues=bool(next_text))
            elif length > MAX_RECORD:
                raise too_long(self.path)
            else:
                texts.append(text)
        if texts:
            yield Record("text", {"text": "".join(texts)}, self.path)
        if length == 0:
            self.tally.skip("an empty file", self.path)

    def kind_of(self, fields: Fields) -> Kind | None:
        # --columns holds for every file of a run, so it must fit all but those whose kind leaves no doubt.
        columns_fit = self.columns.given.keys() <= fields.keys()
        for kind in self.kinds:
            if not columns_fit and kind not in ("chat", "ids"):
                continue
            if any(fields.keys() >= set(needs) for needs in self.needs[kind]):
                return kind
        return None

    def recognise(self, names: Sequence[str]) -> list[str]:
        """Those of a table's column names that make a record, if any do."""
        distinct = {name.strip().casefold(): name for name in names}
        column_of = self.columns.find(tuple(distinct.values()))
        if self.kind_of(column_of) is None:
            return []
        return list(dict.fromkeys(column_of.values()))

    def record(self, row: Any, line: int) -> Record:
        if isinstance(row, Malformed):
            raise row
        if not isinstance(row, dict):
            raise Malformed(f'a record is a JSON object such as {{"text": ...}}, not {row!r:.40}. Mend it')
        flat_row = self.columns.reach_into(row)
        column_of = self.columns.find(tuple(flat_row))
        values = {name: flat_row[column] for name, column in column_of.items()}
        kind = self.kind_of(values)
        if kind is None:
            raise unrecognised(list(flat_row), values, self.columns, self.kinds)
        self.settle_on(kind)
        if self.options.labels_optional and values.get("label") in (None, ""):
            values.pop("label", None)
        if kind == "pairs" and column_of["prompt"].strip().casefold() != "instruction":
            values.pop("context", None)  # only beside an instruction is it known to be part of the prompt
        fields = NORMALISE[kind](values)
        if kind == "pairs" and "messages" in fields:
            kind = "chat"
            if kind not in self.kinds:
                raise Malformed("a pair cannot hold a system prompt or messages. Read the file as chat")
        if kind == "contexts":
            fields["fields"] = self.with_targets(fields["fields"], line)
        notes = {key: str(values[key]) for key in ("id", "split", "group") if values.get(key) not in (None, "")}
        return Record(kind, fields, self.path, line, notes.get("id"), notes.get("split"), notes.get("group"), row)

    def settle_on(self, kind: Kind) -> None:
        """A file holds one kind, so that a row which has lost a field is not taken for another kind."""
        if kind in _DIALOGUES:
            self.kinds = tuple(other for other in self.kinds if other in _DIALOGUES)
        else:
            self.kinds = (kind,)

    def with_targets(self, fields: list[Fields], line: int) -> list[Fields]:
        kept = []
        for item in fields:
            if item["target"]:
                kept.append(item)
            else:
                self.tally.skip("no target", f"{self.path}, line {line}")
        return kept
