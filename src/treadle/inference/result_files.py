"""Writing records with their results as CSV, as an Excel workbook or as JSON lines."""

import csv
import json
import math
import pickle
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from treadle.errors import InputError, SettingsError, import_extra
from treadle.storage.files import to_json
from treadle.storage.outputs import local_output, writing_file

Fields = Mapping[str, Any]

LAST_COLUMN = "error"
"""Every row of results ends with it, which is also how an earlier output is told from a file of the user's."""
_TELLING_COLUMNS = ("logprob", "probability", "place")
"""The results of a decoder, a classifier and a task have one of these too."""
_REWARD_COLUMNS = ("score", "rejected_score")
"""A reward model's have one of these, just before the last."""
MOST_SHEET_ROWS = 2**20 - 1
MOST_SHEET_COLUMNS = 2**14
MOST_CELL_CHARACTERS = 2**15 - 1
_WORKBOOK_NOTE = "Results written by treadle"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?%?\s*")


def json_line(value: Any) -> str:
    """Dates, and whatever else a table holds that JSON lacks, become text."""
    return _encodable(to_json(value, ensure_ascii=False, default=str))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # JSON input can hold half of a surrogate pair


def write_results(name: str | Path, rows: Iterable[tuple[Fields, Fields]], inputs: Sequence[str]) -> None:
    """Each row is a record's own fields and its results. It is read only once the destination is known to be fit.

    The rows wait on disk until all the columns are known, so memory does not grow with their number.
    """
    path = local_output(name)
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise SettingsError(f"--out {name} names no format that treadle writes. End it in .csv, .xlsx or .jsonl.")
    if suffix == ".xlsx":
        import_extra("xlsxwriter", "excel", "Writing an Excel workbook")
    if path.resolve() in {Path(file).resolve() for file in inputs}:
        raise InputError(f"--out {name} is the data itself. Give another --out.")

    with (
        writing_file(path, "an earlier file of results", _is_results) as scratch,
        tempfile.TemporaryFile(dir=scratch.parent) as file,
    ):
        table = _Table(file)
        for own, results in rows:
            table.add(own, results)
            if suffix == ".xlsx":
                _check_fits_a_sheet(table, [*own.values(), *results.values()])
        _WRITERS[suffix](scratch, table)


class _Table:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.length = 0
        self.is_ascii = True
        self.own_columns: dict[str, None] = {}  # a set that keeps its order
        self.result_columns: dict[str, None] = {}

    def add(self, own: Fields, results: Fields) -> None:
        self.length += 1
        self.own_columns |= dict.fromkeys(own)
        self.result_columns |= dict.fromkeys(results)
        self.is_ascii = self.is_ascii and json_line([own, results]).isascii()
        pickle.dump((own, results), self.file)

    def result_names(self) -> dict[str, str]:
        """A result gives way to a column of the input that has its name: `label` becomes `predicted_label`."""
        names = {}
        for column in sorted({**self.result_columns, LAST_COLUMN: None}, key=lambda name: name == LAST_COLUMN):
            names[column] = column
            while names[column] in self.own_columns:
                prefix = "predicted_" if names[column] == "label" else "result_"
                names[column] = prefix + names[column]
        return names

    def header(self) -> list[str]:
        return [*self.own_columns, *self.result_names().values()]

    def rows(self) -> Iterator[dict[str, Any]]:
        names = self.result_names()
        self.file.seek(0)
        for _ in range(self.length):
            own, results = pickle.load(self.file)
            yield {**own, **{name: results.get(column) for column, name in names.items()}}

    def lines(self) -> Iterator[list[Any]]:
        """The header, then each row's cells."""
        header = self.header()
        yield header
        for row in self.rows():
            yield [row.get(name) for name in header]


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return json_line(value) if isinstance(value, list | dict) else _encodable(str(value))


def _write_json_lines(path: Path, table: _Table) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(json_line(row) + "\n" for row in table.rows())


def _write_csv(path: Path, table: _Table) -> None:
    def cell(value: Any) -> str:
        text = _as_text(value)
        # A spreadsheet would run it. After an apostrophe it stays text.
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    # Excel reads UTF-8 only after a byte order mark, which some other programs take for text.
    with path.open("w", encoding="ascii" if table.is_ascii else "utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(cell, line) for line in table.lines())


def _write_workbook(path: Path, table: _Table) -> None:
    import xlsxwriter

    with xlsxwriter.Workbook(path, {"constant_memory": True, "use_zip64": True}) as workbook:
        workbook.set_properties({"comments": _WORKBOOK_NOTE})
        sheet = workbook.add_worksheet()
        for row, line in enumerate(table.lines()):
            for column, value in enumerate(line):
                if isinstance(value, bool):
                    sheet.write_boolean(row, column, value)
                elif _is_sheet_number(value):
                    sheet.write_number(row, column, value)
                elif value is not None:
                    sheet.write_string(row, column, _as_text(value))  # never a formula


def _is_sheet_number(value: Any) -> bool:
    """A sheet keeps 15 digits, so a long id must be text."""
    if isinstance(value, int):
        return abs(value) < 10**15
    return isinstance(value, float) and math.isfinite(value)


def _check_fits_a_sheet(table: _Table, values: Sequence[Any]) -> None:
    advice = "Give an --out that ends in .csv or .jsonl."
    if table.length > MOST_SHEET_ROWS or len(table.own_columns) + len(table.result_columns) >= MOST_SHEET_COLUMNS:
        raise InputError(f"A sheet holds {MOST_SHEET_ROWS:,} rows of {MOST_SHEET_COLUMNS:,} columns at most. {advice}")
    if any(len(_as_text(value)) > MOST_CELL_CHARACTERS for value in values):
        raise InputError(f"Row {table.length:,} has a cell of more than {MOST_CELL_CHARACTERS:,} characters. {advice}")


def _is_results(path: Path) -> bool:
    with suppress(ValueError, LookupError, TypeError, StopIteration, csv.Error, zipfile.BadZipFile):
        if path.suffix.lower() == ".xlsx":
            with zipfile.ZipFile(path) as workbook:
                return _WORKBOOK_NOTE.encode() in workbook.read("docProps/core.xml")
        with path.open(encoding="utf-8-sig", newline="") as file:
            names = next(csv.reader(file)) if path.suffix.lower() == ".csv" else list(json.loads(file.readline()))
        names = [str(name).replace("result_", "") for name in names]
        if names[-1:] != [LAST_COLUMN]:
            return False
        return names[-2] in _REWARD_COLUMNS or any(name in names for name in _TELLING_COLUMNS)
    return False


_WRITERS = {".csv": _write_csv, ".xlsx": _write_workbook, ".jsonl": _write_json_lines}
