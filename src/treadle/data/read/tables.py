"""The rows of a table: CSV with any usual separator and title, or Parquet."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from treadle.data.read.decoding import (
    MAX_EXPANSION,
    MAX_RECORD,
    UNDECODABLE,
    Malformed,
    NumberedRows,
    lines,
    open_text,
    read_head,
    too_expansive,
    too_long,
    undecodable,
)
from treadle.data.read.sources import open_binary, total_bytes
from treadle.errors import InputError

Recognise = Callable[[Sequence[str]], list[str]]
"""Those of a file's field names that the reader can use; none if they do not make a record."""


def table_rows(path: str, encoding: str | None, recognise: Recognise) -> NumberedRows:
    csv.field_size_limit(MAX_RECORD)
    header_line, dialect = _find_header(read_head(path, encoding), recognise)
    rows = _cells(path, encoding, header_line, dialect)
    line, header = next(rows, (1, []))
    if any(UNDECODABLE in name for name in header):
        raise InputError(f"{path}, line {line}: {undecodable(encoding)}.")
    header = [name.strip() for name in header]
    while header and not header[-1]:
        header.pop()
    # A trailing space keeps a repeated name from vanishing in the row's dict, so that it can be refused.
    last_index = {name: index for index, name in enumerate(header)}
    names = [name if last_index[name] == index else f"{name} " for index, name in enumerate(header)]
    for line, cells in rows:
        if [cell.lstrip("\ufeff").strip() for cell in cells] == header:
            continue  # tables joined by `cat`
        if any(UNDECODABLE in cell for cell in cells):
            yield line, Malformed(undecodable(encoding))
        elif len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            noun = "fields" if len(cells) > 1 else "field"
            count = f"the row has {len(cells)} {noun} and the header has {len(header)}"
            yield line, Malformed(f"{count}. Fill every column, and put quotes round a cell that holds the separator")
        else:
            yield line, dict(zip(names, cells, strict=False))


def is_prose(path: str, encoding: str | None, recognise: Recognise) -> bool:
    """True if there is text, and no header in it."""
    head = read_head(path, encoding)
    line, dialect = _find_header(head, recognise)
    header_text = itertools.islice(io.StringIO(head, newline=""), line - 1, line)
    header = next(csv.reader(header_text, **dialect), [])
    names_needed = 1 if line == 1 else 2  # one known word further down is chance
    return bool(head.strip()) and len(recognise(header)) < names_needed


def _cells(path: str, encoding: str | None, first: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, from line `first` on."""
    line = first  # on which the current row begins
    row_length = 0
    line_end = "\n"

    def limited_lines(text: TextIO) -> Iterator[str]:
        """A quoted cell may span any number of lines, so it is the row's length that is limited."""
        nonlocal row_length, line_end
        for text_line in itertools.islice(lines(path, text), first - 1, None):
            row_length += len(text_line)
            if row_length > MAX_RECORD:
                raise too_long(f"{path}, line {line}")
            if line == first:  # the header shows how the table's lines end
                content = text_line.rstrip("\r\n")
                line_end = text_line[len(content) :] or line_end
            yield text_line

    with open_text(path, encoding) as text:
        reader = csv.reader(limited_lines(text), strict=True, **dialect)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):  # whatever changed the rows' line ends changed those in cells too
                    yield line, [cell.replace(line_end, "\n") for cell in cells]
                line = first + reader.line_num
                row_length = 0
        except csv.Error as error:  # never skipped: nothing after an unclosed quote can be trusted
            raise InputError(
                f"{path}, line {line}: a quote is out of place or never closed ({error}). "
                'Put the cell in quotes, and write a quote inside it as "".'
            ) from None


def _find_header(head: str, recognise: Recognise) -> tuple[int, dict[str, Any]]:
    """The header's line, and the table's dialect."""
    head_lines = list(io.StringIO(head, newline="")) or [""]

    def cells_of(number: int, delimiter: str) -> list[str]:
        return [cell for cell in next(csv.reader([head_lines[number]], delimiter=delimiter)) if cell.strip()]

    def score(candidate: tuple[int, str]) -> tuple[int, ...]:
        """Highest for the first row whose names are in use; failing that, for the first of several cells."""
        skipped, delimiter = candidate
        cells = cells_of(skipped, delimiter)
        known_names = len(recognise(cells))
        if known_names == 1 and len(cells) > 1:
            widths_above = (len(cells_of(number, delimiter)) for number in range(skipped))
            if any(width >= len(cells) for width in widths_above):
                known_names = 0  # a cell that happens to say "text", under a header of other names
        unknown_cells = 0 if known_names else len(cells)
        # A table of one column has no separator, so its cells may hold any: take one that they do not hold.
        unused_delimiter = delimiter not in head
        return min(known_names, 2), min(unknown_cells, 2), -skipped, len(cells), unused_delimiter

    candidates = itertools.product(range(min(len(head_lines), 50)), "\t;,|")
    skipped, delimiter = max(candidates, key=score)
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t":  # many tab-separated files know no quoting: a quote is then a character like any other
        try:
            list(csv.reader(head_lines[skipped:], strict=True, **dialect))
        except csv.Error as error:
            if "expected after" in str(error):
                dialect["quoting"] = csv.QUOTE_NONE
    return skipped + 1, dialect


def parquet_rows(path: str, recognise: Recognise) -> NumberedRows:
    """Rows count from 1, in place of lines."""
    import pyarrow
    from pyarrow import parquet

    size = total_bytes([path])
    line = 1

    def check_growth(expanded: int) -> None:
        if expanded > max(MAX_RECORD, MAX_EXPANSION * size):
            raise too_expansive(path)

    try:
        with open_binary(path) as file, parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            groups = [table.metadata.row_group(n) for n in range(table.num_row_groups)]
            claimed = sum(max(group.total_byte_size, group.num_rows) for group in groups)
            check_growth(claimed)
            # A value that is stored once may stand in every row, so the claim is not all: count what comes out, too.
            batch_rows = 64 if claimed < 20 * size else 1
            columns = recognise(table.schema_arrow.names) or None
            expanded = 0
            for batch in table.iter_batches(batch_rows, columns=columns, use_threads=False):
                expanded += batch.nbytes
                check_growth(expanded)
                for row in batch.to_pylist():
                    yield line, {name: _without_nulls(value) for name, value in row.items()}
                    line += 1
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: not a whole Parquet file ({cause}). Copy or download it again.") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
