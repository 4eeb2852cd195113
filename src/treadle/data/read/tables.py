"""The rows of a text table: CSV or TSV, with any usual separator and title."""

import importlib.util
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from treadle.data.read.decoding import (
    MAX_RECORD,
    Malformed,
    NumberedRows,
    is_undecodable,
    lines,
    open_text,
    read_head,
    too_long,
    undecodable,
)
from treadle.data.read.tally import LITERAL_QUOTES, SPACED_CELLS
from treadle.errors import InputError

HEADER_WITHIN = 50
"""Lines, or rows of a sheet."""

Recognise = Callable[[Sequence[str]], int]
"""How many of a header's names the reader knows; 0 if they do not make a record."""


def _own_csv_module() -> Any:
    """The limit on a field's size is a setting of the module, so raising it in `csv` would change the whole program."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_RECORD)
    return module


csv = _own_csv_module()


def column_names(header: Sequence[str]) -> list[str]:
    """Each is distinct, so that no cell vanishes in the row's dict. A repeated name gets trailing spaces."""
    names: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip() or f"column {number}"
        repeats[name] = repeats.get(name, -1) + 1
        names[name + " " * repeats[name]] = None
    return list(names)


def table_rows(
    path: str, encoding: str | None, recognise: Recognise, remark: Callable[[str, int], None], keep_blank: bool
) -> NumberedRows:
    """`remark` is told of each line that is not read as a strict reader of CSV would."""
    rows = _Table(path, encoding, recognise, remark).rows()
    line, header = next(rows, (1, []))
    if is_undecodable("".join(header)):
        raise InputError(f"{path}, line {line}: {undecodable(encoding)}.")
    while header and not header[-1].strip():
        header.pop()
    names = column_names(header)
    width = len(names)
    for line, cells in rows:
        content = "".join(cells)
        if not content or content.isspace():
            if keep_blank:
                yield line, dict.fromkeys(names, "")
        elif is_undecodable(content):
            yield line, Malformed(undecodable(encoding))
        elif len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
            yield line, _ragged(names, cells)
        elif cells[:width] != header:  # tables that were joined by `cat` repeat it
            yield line, dict(zip(names, cells, strict=False))


def _ragged(names: list[str], cells: list[str]) -> Malformed:
    noun = "fields" if len(cells) > 1 else "field"
    count = f"the row has {len(cells)} {noun} and the header has {len(names)}"
    problem = Malformed(f"{count}. Fill every column, and put quotes round a cell that holds the separator")
    problem.cells = dict(zip(names, cells + [""] * len(names), strict=False))
    return problem


def is_prose(path: str, encoding: str | None, recognise: Recognise) -> bool:
    """True if there is text, and no header in it."""
    head = read_head(path, encoding)
    if not head.strip():
        return False
    line, delimiter = _find_header(head, recognise)
    header = _split(list(io.StringIO(head, newline=""))[line - 1], delimiter)
    names_needed = 1 if line == 1 else 2  # one known word further down is chance
    return recognise(header) < names_needed


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


class _Table:
    """The cells of each row, from the header on."""

    def __init__(
        self, path: str, encoding: str | None, recognise: Recognise, remark: Callable[[str, int], None]
    ) -> None:
        self.path = path
        self.encoding = encoding
        self.remark = remark
        head = read_head(path, encoding)
        self.first, self.delimiter = _find_header(head, recognise)
        header = "".join(list(io.StringIO(head, newline=""))[self.first - 1 : self.first])
        self.line_end = header[len(header.rstrip("\r\n")) :] or "\n"
        self.separators = header.count(self.delimiter)
        self.is_spaced = 0 < self.separators == header.count(f"{self.delimiter} ")
        """As a person types it: text, label"""
        self.has_quoted_header = header.startswith('"')
        self.line = self.first
        """On which the current row begins."""
        self.row_text: list[str] = []
        """The lines of the current row."""

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        is_quoted = self.delimiter != "\t" or self.has_quoted_header or self._quotes_properly()
        dialect: dict[str, Any] = {"delimiter": self.delimiter, "skipinitialspace": self.is_spaced, "strict": True}
        if not is_quoted:
            dialect["quoting"] = csv.QUOTE_NONE
        self.line = self.first
        self.row_text = []
        with open_text(self.path, self.encoding) as text:
            reader = csv.reader(self._lines(text), **dialect)
            try:
                for cells in reader:
                    if len(self.row_text) > 1:  # whatever changed the rows' line ends changed those in cells too
                        cells = [cell.replace(self.line_end, "\n") for cell in cells]
                    elif self.line > self.first:
                        cells = self._as_meant(cells, self.row_text[0], is_quoted)
                    yield self.line, cells
                    self.line = self.first + reader.line_num
                    self.row_text.clear()
            except csv.Error as error:  # never skipped: nothing after an unclosed quote can be trusted
                raise InputError(
                    f"{self.path}, line {self.line}: a quote is out of place or never closed ({error}). "
                    'Put the cell in quotes, and write a quote inside it as "".'
                ) from None

    def _lines(self, text: TextIO) -> Iterator[str]:
        """A quoted cell may span any number of lines, so it is the row's length that is limited."""
        row_length = 0
        for line in itertools.islice(lines(self.path, text), self.first - 1, None):
            if not self.row_text:
                row_length = 0
            row_length += len(line)
            if row_length > MAX_RECORD:
                raise too_long(f"{self.path}, line {self.line}")
            self.row_text.append(line)
            yield line

    def _as_meant(self, cells: list[str], line: str, is_quoted: bool) -> list[str]:
        """No program writes a space before a cell's opening quote, so a person did, and meant the quotes as such."""
        if self.is_spaced and f"{self.delimiter} " in line:
            self.remark(SPACED_CELLS, self.line)
        if '"' not in line:
            return cells
        if not is_quoted:
            if any(cell.startswith('"') for cell in cells):
                self.remark(LITERAL_QUOTES, self.line)
            return cells
        if self.is_spaced or f'{self.delimiter} "' not in line:
            return cells
        try:
            retyped = next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return cells
        if "".join(retyped).count('"') == "".join(cells).count('"'):
            return cells
        self.remark(SPACED_CELLS, self.line)
        return retyped

    def _quotes_properly(self) -> bool:
        """Many tab-separated files know no quoting. A quote is then a character like any other."""
        with open_text(self.path, self.encoding) as text:
            rest = self._lines(text)
            for line in rest:
                if '"' in line and not self._is_proper_row(line, rest):
                    return False
                self.line += len(self.row_text)
                self.row_text.clear()
        return True

    def _is_proper_row(self, line: str, rest: Iterator[str]) -> bool:
        """False if the quotes of the row that begins here make no sense, or would join several whole rows into one."""
        try:
            next(csv.reader(itertools.chain([line], rest), delimiter="\t", strict=True))
        except csv.Error:
            closes_in_mid_cell = "".join(self.row_text).count('"') % 2 == 0 or next(rest, None) is not None
            if closes_in_mid_cell:
                return False
        else:
            if len(self.row_text) == 1:
                return True
        swallowed = [line for line in self.row_text if line.strip()]
        return not self.separators or any(line.count("\t") != self.separators for line in swallowed)


def _find_header(head: str, recognise: Recognise) -> tuple[int, str]:
    """The header's line, and the table's separator."""
    head_lines = list(io.StringIO(head, newline="")) or [""]

    def cells_of(number: int, delimiter: str) -> list[str]:
        return [cell for cell in _split(head_lines[number], delimiter) if cell.strip()]

    def score(candidate: tuple[int, str]) -> tuple[int, ...]:
        """Highest for the first row whose names are in use; failing that, for the first of several cells."""
        skipped, delimiter = candidate
        cells = cells_of(skipped, delimiter)
        known_names = recognise(cells)
        if known_names == 1 and len(cells) > 1:
            widths_above = (len(cells_of(number, delimiter)) for number in range(skipped))
            if any(width >= len(cells) for width in widths_above):
                known_names = 0  # a cell that happens to say "text", under a header of other names
        unknown_cells = 0 if known_names else len(cells)
        # A table of one column has no separator, so its cells may hold any: take one that they do not hold.
        unused_delimiter = delimiter not in head
        return min(known_names, 2), min(unknown_cells, 2), -skipped, len(cells), unused_delimiter

    candidates = itertools.product(range(min(len(head_lines), HEADER_WITHIN)), "\t;,|")
    skipped, delimiter = max(candidates, key=score)
    return skipped + 1, delimiter
