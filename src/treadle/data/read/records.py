"""Records of a known kind from files as people save them. What is left out is counted, and what is wrong refused."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.data.read import arrow, formats, sheets, tables
from treadle.data.read.account import Account
from treadle.data.read.decoding import (
    MAX_RECORD,
    Malformed,
    NotText,
    NumberedRows,
    check_expansion,
    read_head,
    too_long,
)
from treadle.data.read.json_files import json_rows
from treadle.data.read.kinds import DIALOGUES, NEEDS, PARSERS, Kind, expected, fits, unrecognised
from treadle.data.read.names import Naming, folded
from treadle.data.read.sources import Source, suffix
from treadle.data.read.split_names import TRAIN, is_split
from treadle.data.read.tally import FASTA_BY_NAME, NEW_SINCE_VERSION_1, Tally
from treadle.data.read.values import Fields, NothingToLearn, as_text, holds_something
from treadle.data.read.wrappers import rows_within
from treadle.errors import InputError
from treadle.settings.limits import MOST_EXAMPLE_CHARACTERS

READER_VERSION = 2
"""Raise it when a file would give other records than before. Caches depend on it."""
_TOO_LONG = f"more than {MOST_EXAMPLE_CHARACTERS:,} characters, which is too long for an example"
_TOKENIZED_WHOLE = NEEDS.keys() - {"text", "ids", "labelled", *DIALOGUES}
"""Texts are tokenized in pieces or cut, and conversations are measured against the limit of their run."""
_EMPTY_FILE = "an empty file"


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
    further_fields: bool = False
    """The caller passes on each record's `raw` fields. All columns are then read, and none is unused."""
    split: str | None = None
    """Of records that name a split, only those of this one are read."""
    limit: int | None = None
    """Only the first this many records are read."""
    special_ids: bool = False
    """For whatever tokenizes the records: text that spells a special token is that token."""
    reader_version: int | None = None
    """That of a stored run. Data that would now give other records than it did then is refused."""

    @staticmethod
    def of(settings: Any, *kinds: Kind, **more: Any) -> "ReadOptions":
        return ReadOptions(
            kinds,
            tuple(settings.columns),
            settings.encoding,
            settings.skip_bad_records,
            special_ids=getattr(settings, "special_tokens", None) == "ids",
            reader_version=getattr(settings, "reader_version", None),
            **more,
        )

    def for_source(self, source: Source) -> "ReadOptions":
        """The same, for only those records of its files that belong to the source."""
        return dataclasses.replace(self, split=source.split, limit=source.limit)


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
    raw: Fields | None = None
    """The row as stored, to be passed on and never parsed again. Whole only with `ReadOptions.further_fields`."""
    continues: bool = False
    """The next record is the next piece of the same text."""

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"


class Row(NamedTuple):
    """One row of the input, whether or not it gave a record."""

    raw: Fields
    """Its own columns, as stored. Empty if it could not be parsed."""
    place: str
    record: Record | None
    reason: str | None = None
    """Why there is no record."""


def read_records(files: Sequence[str], options: ReadOptions, tally: Tally | None = None) -> Iterator[Record]:
    """Streams the files' records in order, then tells the user what was skipped and which fields were not used.

    A caller that brings its own `tally` tells the user itself, with `tally.report()`.
    """
    is_own_tally = tally is None
    if tally is None:
        tally = Tally()
    tally.files = list(map(str, files))
    yield from records_of_files(range(len(files)), options, tally)
    if not tally.read:
        raise nothing_read(tally, options)
    if is_own_tally:
        tally.report()


def records_of_files(numbers: range, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    """Those of some of `tally.files`, which may hold none."""
    tally.specials_are_ids = options.special_ids
    naming = Naming(options.columns)
    readers = (_FileReader(number, options, naming, tally) for number in numbers)
    for record in itertools.chain.from_iterable(reader.records() for reader in readers):
        if tally.read == options.limit:
            tally.stopped_at = options.limit
            break
        if not record.continues:
            tally.read += 1
        yield record


def with_distinct_ids(records: Iterable[Record], options: ReadOptions, tally: Tally) -> Iterator[Record]:
    """A record that repeats an earlier one's id is a bad record."""
    first_places: dict[str, str] = {}
    for record in records:
        if record.id is None:
            yield record
        elif record.id not in first_places:
            first_places[record.id] = record.place
            yield record
        elif options.skip_bad_records:
            tally.skip("a repeated id", tally.files.index(record.path), record.line)
        else:
            raise InputError(
                f"{record.place}: the id {record.id!r} is repeated from {first_places[record.id]}. Give each record "
                "its own or none, or pass over the later ones with --skip-bad-records."
            )


def read_rows(files: Sequence[str], options: ReadOptions) -> Iterator[Row]:
    """Every row of the files, in order: blank, empty and malformed ones too. Only a damaged file is refused."""
    options = dataclasses.replace(options, further_fields=True, pieces=False)
    tally = Tally(list(map(str, files)))
    naming = Naming(options.columns)
    for number in range(len(files)):
        for row in _FileReader(number, options, naming, tally).every_row():
            tally.read += 1
            yield row
    if not tally.read:
        raise nothing_read(tally, options)
    tally.report()


def nothing_read(tally: Tally, options: ReadOptions) -> InputError:
    if tally.splits_left and not tally.splits_taken:
        return InputError(
            f"{tally.source}: no record is of the split {options.split!r}; {tally.described_splits()}. Choose one "
            "with --data-split or --eval-split, or give --columns ignore=split if that field means something else."
        )
    if tally.passed_over and not tally.skipped:
        return InputError(f"{tally.source}: no file holds text or records. Check that this is the right data.")
    if set(tally.skipped) <= {_EMPTY_FILE}:
        return InputError(
            f"{tally.source}: the file is empty, or has a header and no records. Give one that holds data."
        )
    skipped = tally.described(tally.skipped)
    return InputError(f"{tally.source}: nothing is left to use after skipping {skipped}. Check the data.")


def detect_kind(path: str, options: ReadOptions) -> Kind:
    """That of the file's first record."""
    return next(read_records([path], dataclasses.replace(options, pieces=True))).kind


def is_fasta(path: str) -> bool:
    try:
        return formats.format_of(str(path)) == "fasta"
    except InputError:  # reading it will say what is wrong
        return False


def splits_named_in(path: str, options: ReadOptions) -> Iterator[str | None]:
    """The split that each row of the file names, without parsing any record."""
    return _FileReader(0, options, Naming(options.columns), Tally([path])).splits()


class _FileReader:
    """Parses one of `tally.files` into rows, and each row into a record."""

    def __init__(self, number: int, options: ReadOptions, naming: Naming, tally: Tally) -> None:
        self.number = number
        self.path = tally.files[number]
        self.options = options
        self.naming = naming
        self.tally = tally
        self.kinds = options.kinds or tuple(NEEDS)
        self.needs = dict(NEEDS)
        if options.labels_optional:
            self.needs["labelled"] = NEEDS["labelled"][:1]
        if not options.kinds:  # a lone prompt is more often a pair whose answer has an unknown name
            self.needs["problems"] += ("ground_truth",)
        self.fitting = functools.lru_cache(256)(self._fitting)
        self.is_fasta = False

    def records(self) -> Iterator[Record]:
        file_format = self.file_format()
        if file_format is None:
            return
        if file_format == "text" and "text" in self.kinds:
            if self.is_wanted(None):
                yield from self.plain_text()
            return
        empty = True
        for line, row in self.rows(file_format):
            empty = False
            try:
                record = self.record(row, line)
            except NothingToLearn as lack:
                self.check_version(str(lack), line)
                self.tally.skip(str(lack), self.number, line)
            except Malformed as problem:
                self.skip_or_refuse(problem, line)
            else:
                if record is not None:
                    yield record
        if empty:
            self.tally.skip(_EMPTY_FILE, self.number)

    def every_row(self) -> Iterator[Row]:
        file_format = self.file_format()
        if file_format is None:
            return
        if file_format == "text" and "text" in self.kinds:
            for document in self.plain_text():
                yield Row(document.fields, document.place, document)
            return
        for line, row in self.rows(file_format, keep_blank=True):
            place = f"{self.path}, line {line}"
            raw = row if isinstance(row, dict) else {}
            try:
                record = self.record(row, line)
            except NothingToLearn as lack:
                yield Row(raw, place, None, f"the record has {lack}")
            except Malformed as problem:
                if file_format != "json" and raw and not self.fitting(tuple(self.naming.flattened(raw)), self.kinds):
                    raise InputError(f"{place}: {problem}.") from None  # no row of this table would do
                yield Row(problem.cells or raw, place, None, str(problem))
            else:
                if record is not None:
                    yield Row(raw, place, record)

    def splits(self) -> Iterator[str | None]:
        file_format = self.file_format()
        if file_format is None or (file_format == "text" and self.is_prose()):
            return
        for _, row in self.rows(file_format):
            if isinstance(row, dict):
                account = Account(self.naming.flattened(row), self.naming, self.naming.record)
                split = _optional_text(account.peek("split"))
                yield split and split.strip()

    def file_format(self) -> formats.Format | None:
        """None for a file, such as a picture in a folder of notes, that is passed over."""
        try:
            file_format = formats.format_of(self.path, self.options.encoding)
        except NotText as other:
            is_named_as_data = suffix(self.path) in (*formats.SUFFIXES, ".txt", ".md")
            if is_named_as_data or len(self.tally.files) == 1:
                raise
            self.pass_over(other.what)
            return None
        check_expansion(self.path)
        self.is_fasta = file_format == "fasta"
        if self.is_fasta and suffix(self.path) in formats.NEWER_FASTA_SUFFIXES:
            if not formats.begins_as_fasta(read_head(self.path, self.options.encoding)):
                self.check_version(FASTA_BY_NAME, 1)
        return file_format

    def is_prose(self) -> bool:
        return tables.is_prose(self.path, self.options.encoding, self.recognise)

    def pass_over(self, what: str) -> None:
        self.tally.passed_over.append((self.number, what))

    def remark(self, remark: str, line: int) -> None:
        self.check_version(remark, line)
        self.tally.remark(remark, self.number, line)

    def check_version(self, remark: str, line: int) -> None:
        if self.options.reader_version == 1 and remark in NEW_SINCE_VERSION_1:
            raise InputError(
                f"{self.path}, line {line}: this record has {remark}. treadle 0.1, which began this run, read it "
                "otherwise, so the run cannot go on with the same records. Start a new run from its weights: "
                "give --init with this run's folder, and a new --out."
            )

    def rows(self, file_format: formats.Format, keep_blank: bool = False) -> NumberedRows:
        path = self.path
        encoding = self.options.encoding
        if file_format == "parquet":
            return arrow.parquet_rows(path, self.wanted)
        if file_format == "arrow":
            return arrow.arrow_rows(path, self.wanted)
        if file_format == "sheets":
            return sheets.sheet_rows(path, self.recognise, self.pass_over, keep_blank)
        if file_format == "json":
            return rows_within(json_rows(path, encoding), self.tally)
        if file_format == "fasta":
            return formats.fasta_rows(path, encoding)
        if file_format == "table" or not self.is_prose():
            return tables.table_rows(path, encoding, self.recognise, self.remark, keep_blank)
        if self.options.labels_optional and "labelled" in self.kinds:
            self.naming = Naming(())  # bare lines have no columns for --columns to name
            self.fitting.cache_clear()
            return formats.line_rows(path, encoding, keep_blank)
        raise InputError(
            f"{path} is plain text, and a record here needs {expected(self.kinds)}. "
            "Give JSON lines or a table with those fields, or say which is which with --columns."
        )

    def skip_or_refuse(self, problem: Malformed, line: int) -> None:
        if self.options.skip_bad_records:
            self.tally.skip("an error", self.number, line, str(problem))
            return
        message = f"{self.path}, line {line}: {problem}"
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
            self.tally.skip(_EMPTY_FILE, self.number)

    def _fitting(self, names: tuple[str, ...], kinds: tuple[Kind, ...]) -> list[Kind]:
        """Those of the kinds that a row with these columns could be."""
        columns = self.naming.record
        found = columns.find(names)
        # --columns holds for every file of a run, so it must fit all but those whose kind leaves no doubt.
        if not columns.given.keys() <= found.keys():
            kinds = tuple(kind for kind in kinds if kind in ("chat", "ids"))
        return [kind for kind in kinds if fits(self.needs[kind], found)]

    def recognise(self, names: Sequence[str]) -> int:
        """How many of a header's names are known, if they make a record."""
        if not self.fitting(tuple(names), self.kinds):
            return 0
        return len({folded(column) for column in self.known(names)})

    def known(self, names: Sequence[str]) -> set[str]:
        return set(itertools.chain(*self.naming.record.find(tuple(names)).values()))

    def wanted(self, names: Sequence[str]) -> list[str]:
        """The columns of a Parquet or Arrow file that have to be read."""
        if self.options.further_fields or not self.recognise(names):
            return list(names)
        known = self.known(names)
        return [name for name in names if name in known or folded(name) in self.naming.outer_names]

    def kind_of(self, row: Account, names: tuple[str, ...]) -> Kind:
        fitting = self.fitting(names, self.kinds)
        if not fitting:
            raise unrecognised(row, names, self.kinds)
        kind = fitting[0]
        if len(fitting) > 1 and None in row.rest.values():  # a table of several layouts fills the others with null
            present = self.fitting(tuple(name for name in names if row.rest[name] is not None), self.kinds)
            if present and present[0] in DIALOGUES:
                kind = present[0]
        # A file holds one kind, so that a row which has lost a field is not taken for another kind.
        if len(self.kinds) > 1 and self.kinds != DIALOGUES:
            alike = DIALOGUES if kind in DIALOGUES else (kind,)
            self.kinds = tuple(other for other in self.kinds if other in alike)
        return kind

    def is_wanted(self, split: str | None) -> bool:
        """A record that names no split is for training."""
        wanted = self.options.split
        if wanted is None:
            return True
        taken = is_split(split or TRAIN, wanted)
        if split is not None:
            self.tally.count_split(split, taken)
        return taken

    def record(self, stored: Any, line: int) -> Record | None:
        """None for a row of another split."""
        if isinstance(stored, Malformed):
            raise stored
        if not isinstance(stored, dict):
            raise Malformed(f'a record is a JSON object such as {{"text": ...}}, not {stored!r:.40}. Mend it')
        values = self.naming.flattened(stored)
        row = Account(values, self.naming, self.naming.record)
        kind = self.kind_of(row, tuple(values))
        split = None
        if "split" in row:
            split = as_text(row.peek("split"), "split").strip() or None
            if self.options.split is not None or kind == "contexts":
                row.take("split")
        if not self.is_wanted(split):
            return None

        if self.options.labels_optional and "label" in row and not holds_something(row.peek("label")):
            row.found = {name: columns for name, columns in row.found.items() if name != "label"}
        fields = PARSERS[kind](row)
        if kind == "pairs" and "messages" in fields:
            kind = "chat"
            if kind not in self.kinds:
                raise Malformed("a pair cannot hold messages, a system prompt, reasoning or tools. Read it as chat")
        is_limited = kind in _TOKENIZED_WHOLE and self.options.reader_version != 1
        if is_limited and _characters(fields) > MOST_EXAMPLE_CHARACTERS:
            raise NothingToLearn(_TOO_LONG)
        if kind == "contexts":
            fields["fields"] = self.with_targets(fields["fields"], line)
        for remark in row.remarks:
            self.remark(remark, line)

        record = Record(kind, fields, self.path, line, split=split, raw=stored)
        if row.rest:
            record.id = _optional_text(row.peek("id"))
            record.group = _optional_text(row.peek("group"))
        if self.is_fasta:
            row.take("id")  # the name of a sequence is part of the format, not a field that the user added
        if (row.rest or row.inner) and not self.options.further_fields:
            self.tally.leave_unused(row.unused(known=self.tally.unused))
        return record

    def with_targets(self, fields: list[Fields], line: int) -> list[Fields]:
        kept = []
        for item in fields:
            if item["target"]:
                kept.append(item)
            else:
                self.tally.skip("no target", self.number, line)
        return kept


def _characters(values: dict[str, Any] | list[Any]) -> int:
    count = 0
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, str):
            count += len(value)
        elif isinstance(value, (dict, list)):
            count += _characters(value)
    return count


def _optional_text(value: Any) -> str | None:
    """An id, a split or a title. A data frame writes NaN where one is missing."""
    return str(value) if holds_something(value) else None
