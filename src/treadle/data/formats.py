"""From a file to its rows as they are stored: plain text, JSON, tables, Parquet and FASTA."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TextIO

from treadle.data.decoding import (
    MAX_EXPANSION,
    MAX_RECORD,
    UNDECODABLE,
    count_lines,
    lines,
    open_text,
    too_expansive,
    too_long,
    undecodable,
)
from treadle.data.sources import open_binary, suffix, total_bytes
from treadle.errors import InputError

MAX_NESTING = 100
HEAD = 1 << 16
"""Characters from which a file's format and a table's header are told."""
PIECE = 4 << 20

Format = Literal["text", "json", "table", "parquet", "fasta"]
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".fas"), "fasta"),
}


class Malformed(Exception):
    """One record is wrong, and the next may be sound. The message gives the cause and the fix, without the place."""


Stored = Iterator[tuple[int, Any]]
"""Each row's first line, and the row or a `Malformed` in its stead."""

Recognise = Callable[[Sequence[str]], list[str]]
"""Those of a file's field names that the reader can use; none if they do not make a record."""


def read_head(path: str, encoding: str | None) -> str:
    with open_text(path, encoding) as text:
        return text.read(HEAD)


def format_of(path: str, encoding: str | None = None) -> Format:
    """By content where that is unmistakable, else by the file's name."""
    with open_binary(path) as file:
        if file.read(5) == b"PAR1\x15":
            return "parquet"
    head = read_head(path, encoding).lstrip()
    if re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        return "json"
    if suffix(path) not in SUFFIXES and re.match(r">\S[^\r\n]*[\r\n]+[A-Z]{20,}\*?[\r\n]", head):
        return "fasta"
    return SUFFIXES.get(suffix(path), "text") if head else "text"


def text_pieces(path: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    """A plain text file, a few MB at a time, with LF for CRLF."""
    with open_text(path, encoding) as text:
        line, rest = 1, ""
        block = text.read(PIECE)
        line_end = "\r\n" if "\n" in block else "\r"  # beside other line ends, a lone CR is a character
        while block:
            piece, block = rest + block, text.read(PIECE)
            cut = _word_boundary(piece) if block else len(piece)
            piece, rest = piece[:cut].replace("\r\n", "\n").replace(line_end, "\n"), piece[cut:]
            if UNDECODABLE in piece:
                line += piece.count("\n", 0, piece.index(UNDECODABLE))
                raise InputError(f"{path}, line {line}: {undecodable(encoding)}.")
            yield line, piece
            line += piece.count("\n")


def _word_boundary(piece: str) -> int:
    """A late place at which tokenizers split anyway: before a lone space, or failing that after a line."""
    start = max(0, len(piece) - HEAD)
    for pattern in (r"(?s).*\w(?= \w)", r"(?s).*\n(?=\S)"):
        if found := re.match(pattern, piece[start:]):
            return start + found.end()
    return len(piece) - piece.endswith("\r")


def fasta_rows(path: str, encoding: str | None) -> Stored:
    def row() -> Any:
        sequence = "".join(parts).removesuffix("*")  # the stop codon
        if UNDECODABLE in header or UNDECODABLE in sequence:
            return Malformed(undecodable(encoding))
        if stray := re.search(r"[^A-Za-z*.-]", sequence):
            return Malformed(f"the sequence holds {stray[0]!r}, which is not a residue. Mend it")
        return {"id": header, "text": sequence.upper()}

    first, header, length = 0, "", 0
    parts: list[str] = []
    with open_text(path, encoding) as text:
        for number, line in enumerate(lines(path, text), 1):
            line = line.lstrip("\ufeff").strip()
            if line.startswith(">"):
                if first:
                    yield first, row()
                first, header, length, parts = number, line[1:].strip(), 0, []
            elif line and not line.startswith((";", "#")):
                if not first:
                    raise InputError(f"{path}, line {number}: FASTA starts with a >NAME line. Remove what precedes it.")
                parts.append("".join(line.split()))
                if (length := length + len(line)) > MAX_RECORD:
                    raise too_long(f"{path}, line {first}")
    if first:
        yield first, row()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Malformed(f"the JSON has the key {repeated!r} twice. Keep one")
    return value


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)
_TOO_DEEP = f"the JSON is nested beyond the limit of {MAX_NESTING} levels. Flatten it"
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_json(source: str, encoding: str | None = None) -> Any:
    """One value, or raises `Malformed`."""
    if UNDECODABLE in source:
        raise Malformed(undecodable(encoding))
    try:
        value = _JSON.decode(source)
    except json.JSONDecodeError as error:
        raise Malformed(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). Mend it") from None
    except RecursionError:
        raise Malformed(_TOO_DEEP) from None
    except ValueError:
        raise Malformed("a number in the JSON has thousands of digits. Put it in quotes") from None
    if source.count("[") + source.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise Malformed(_TOO_DEEP)
    if _SURROGATE.search(source) and re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
        raise Malformed("the JSON holds half of a surrogate pair, which is not a character. Remove the \\ud... escape")
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _parsed(source: str, encoding: str | None) -> Any:
    try:
        return parse_json(source, encoding)
    except Malformed as problem:
        return problem


def json_rows(path: str, encoding: str | None) -> Stored:
    """JSON lines, an array of records, or indented records one after another."""
    head = read_head(path, encoding).lstrip()
    with open_text(path, encoding) as text:
        if re.match(r'\[|\{\s*[\r\n]|[^\r\n]*[,\[{][ \t]*[\r\n]+[ \t"]', head):
            for line, source in _json_values(path, text, head.startswith("[")):
                yield line, _parsed(source, encoding)
        else:
            for line, source in enumerate(lines(path, text), 1):
                if source := source.lstrip("\ufeff").strip():  # files joined by `cat` keep their marks
                    yield line, _parsed(source, encoding)


def _json_values(path: str, text: TextIO, array: bool) -> Iterator[tuple[int, str]]:
    """The text of each value in an array or a sequence, holding little more than one in memory."""
    buffer, at, line = "", 0, 1
    extent = json.JSONDecoder(parse_int=len, strict=False).raw_decode  # lenient: parse_json judges each value

    def read_more() -> bool:
        nonlocal buffer, at
        if len(buffer) - at > MAX_RECORD:
            raise too_long(f"{path}, line {line}")
        block = text.read(max(HEAD, min(len(buffer) - at, MAX_RECORD // 4)))
        block += text.read(1) if block.endswith("\r") else ""
        buffer, at = buffer[at:] + block, 0
        return bool(block)

    def take(stop: int) -> str:
        nonlocal at, line
        taken, at = buffer[at:stop], stop
        line += count_lines(taken)
        return taken

    def next_character() -> str:
        while True:
            found = _NOT_BLANK.search(buffer, at)
            take(found.start() if found else len(buffer))
            if found or not read_more():
                return buffer[at : at + 1]

    def refusal(cause: str, lines_on: int = 0) -> InputError:
        return InputError(f"{path}, line {line + lines_on}: not valid JSON ({cause}). Mend it, or copy it again.")

    def value() -> str:
        while True:
            try:
                return take(extent(buffer, at)[1])
            except json.JSONDecodeError as error:
                lines_on = count_lines(buffer[at : error.pos])
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if not (cut_short and read_more()):
                    raise refusal("the file is cut off" if cut_short else error.msg, lines_on) from None
            except RecursionError:
                raise InputError(f"{path}, line {line}: {_TOO_DEEP}.") from None

    if array:
        next_character()
        take(at + 1)
    while next_character() != ("]" if array else ""):
        yield line, value()
        if array and (after := next_character()) != "]":
            if after != ",":
                raise refusal("a comma or ] should follow a record" if after else "the file is cut off")
            take(at + 1)
    take(at + 1)
    if array and next_character():
        raise refusal("there is more after the array's end; a line of JSON lines is an object, not a list")


def table_rows(path: str, encoding: str | None, recognise: Recognise) -> Stored:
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
            count = f"the row has {len(cells)} fields and the header has {len(header)}"
            yield line, Malformed(f"{count}. Fill every column, and put quotes round a cell that holds the separator")
        else:
            yield line, dict(zip(names, cells, strict=False))


def is_prose(path: str, encoding: str | None, recognise: Recognise) -> bool:
    """True if there is text, and no header in it."""
    head = read_head(path, encoding)
    line, dialect = _find_header(head, recognise)
    header = next(csv.reader(itertools.islice(io.StringIO(head, newline=""), line - 1, line), **dialect), [])
    return bool(head.strip()) and not recognise(header)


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

    def likeness(candidate: tuple[int, str]) -> tuple[int, ...]:
        """The most names in use; failing that, the first row of several cells."""
        skipped, delimiter = candidate
        cells = [cell for cell in next(csv.reader([head_lines[skipped]], delimiter=delimiter)) if cell.strip()]
        known = len(recognise(cells))
        # A table of one column has no separator, so its cells may hold any: take one that they do not hold.
        return known, 0 if known else min(len(cells), 2), -skipped, len(cells), delimiter not in head

    skipped, delimiter = max(itertools.product(range(min(len(head_lines), 50)), ",;\t|"), key=likeness)
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t":  # many tab-separated files know no quoting: a quote is then a character like any other
        try:
            list(csv.reader(head_lines[skipped:], strict=True, **dialect))
        except csv.Error as error:
            if "expected after" in str(error):
                dialect["quoting"] = csv.QUOTE_NONE
    return skipped + 1, dialect


def parquet_rows(path: str, recognise: Recognise) -> Stored:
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
