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
    ModelFiles,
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


def table_rows(path: str, encoding: str | None, recognise: Recognise) -> ModelFiles:
    csv.field_size_limit(MAX_RECORD)
    rows = _cells(path, encoding, *_find_header(read_head(path, encoding), recognise))
    line, header = next(rows, (1, []))
    if any(UNDECODABLE in name for name in header):
        raise InputError(f"{path}, line {line}: {undecodable(encoding)}.")
    header = [name.strip() for name in header]
    while header and not header[-1]:
        header.pop()
    last = {name: at for at, name in enumerate(header)}
    names = [name if last[name] == at else f"{name} " for at, name in enumerate(header)]  # so that a repeat shows
    for line, cells in rows:
        if [cell.lstrip("\ufeff").strip() for cell in cells] == header:
            continue  # tables joined by `cat`
        if any(UNDECODABLE in cell for cell in cells):
            yield line, Malformed(undecodable(encoding))
        elif len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            count = f"the row has {len(cells)} field{'s' * (len(cells) > 1)} and the header has {len(header)}"
            yield line, Malformed(f"{count}. Fill every column, and put quotes round a cell that holds the separator")
        else:
            yield line, dict(zip(names, cells, strict=False))


def is_prose(path: str, encoding: str | None, recognise: Recognise) -> bool:
    """True if there is text, and no header in it."""
    head = read_head(path, encoding)
    line, dialect = _find_header(head, recognise)
    header = next(csv.reader(itertools.islice(io.StringIO(head, newline=""), line - 1, line), **dialect), [])
    return bool(head.strip()) and len(recognise(header)) < min(line, 2)  # one word further down is chance


def _cells(path: str, encoding: str | None, first: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, from line `first` on."""
    line, length, line_end = first, 0, "\n"

    def measured(text: TextIO) -> Iterator[str]:
        nonlocal length, line_end
        for physical in itertools.islice(lines(path, text), first - 1, None):
            if (length := length + len(physical)) > MAX_RECORD:
                raise too_long(f"{path}, line {line}")
            if line == first:
                line_end = physical[len(physical.rstrip("\r\n")) :] or line_end
            yield physical

    with open_text(path, encoding) as text:
        reader = csv.reader(measured(text), strict=True, **dialect)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):  # whatever changed the rows' line ends changed those in cells too
                    yield line, [cell.replace(line_end, "\n") for cell in cells]
                line, length = first + reader.line_num, 0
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

    def likeness(candidate: tuple[int, str]) -> tuple[int, ...]:
        """The first row whose names are in use; failing that, the first of several cells."""
        skipped, delimiter = candidate
        cells = cells_of(skipped, delimiter)
        known = len(recognise(cells))
        if known == 1 and any(len(cells_of(n, delimiter)) >= len(cells) > 1 for n in range(skipped)):
            known = 0  # a cell that happens to say "text", under a header of other names
        # A table of one column has no separator, so its cells may hold any: take one that they do not hold.
        return min(known, 2), 0 if known else min(len(cells), 2), -skipped, len(cells), delimiter not in head

    skipped, delimiter = max(itertools.product(range(min(len(head_lines), 50)), "\t;,|"), key=likeness)
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t":  # many tab-separated files know no quoting: a quote is then a character like any other
        try:
            list(csv.reader(head_lines[skipped:], strict=True, **dialect))
        except csv.Error as error:
            if "expected after" in str(error):
                dialect["quoting"] = csv.QUOTE_NONE
    return skipped + 1, dialect


def parquet_rows(path: str, recognise: Recognise) -> ModelFiles:
    """Rows count from 1, in place of lines."""
    import pyarrow
    from pyarrow import parquet

    size, line = total_bytes([path]), 1

    def check_growth(expanded: int) -> None:
        if expanded > max(MAX_RECORD, MAX_EXPANSION * size):
            raise too_expansive(path)

    try:
        with open_binary(path) as file, parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            groups = [table.metadata.row_group(n) for n in range(table.num_row_groups)]
            claimed, expanded = sum(max(group.total_byte_size, group.num_rows) for group in groups), 0
            check_growth(claimed)
            # A value that is stored once may stand in every row, so the claim is not all: count what comes out, too.
            batch_rows = 64 if claimed < 20 * size else 1
            columns = recognise(table.schema_arrow.names) or None
            for batch in table.iter_batches(batch_rows, columns=columns, use_threads=False):
                check_growth(expanded := expanded + batch.nbytes)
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
