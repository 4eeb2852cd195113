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
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".fas"), "fasta"),
}


class Malformed(Exception):
    """One record is wrong, and the next may be sound. The message gives the cause and the fix, without the place."""


Stored = Iterator[tuple[int, Any]]
"""Each row's first line, and the row or a `Malformed` in its stead."""

Recognise = Callable[[Sequence[str]], int]
"""How many of these field names the reader can use; 0 if they do not make a record."""


def read_head(path: str, encoding: str | None) -> str:
    with open_text(path, encoding) as text:
        return text.read(HEAD)


def format_of(path: str, encoding: str | None = None) -> Format:
    """By content where that is unmistakable, else by the file's name."""
    with open_binary(path) as file:
        if re.match(rb"PAR1\x15", file.read(5)) or path.lower().endswith(".parquet"):
            return "parquet"
    head = read_head(path, encoding).lstrip()
    if re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        return "json"
    if suffix(path) not in SUFFIXES and re.match(r">\S[^\r\n]*[\r\n]+[A-Z]{20,}\*?[\r\n]", head):
        return "fasta"
    return SUFFIXES.get(suffix(path), "text")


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
    extent, blank = json.JSONDecoder(parse_int=len, strict=False).raw_decode, re.compile(r"[\s\ufeff]*")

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
        while take(blank.match(buffer, at).end()) is not None and at == len(buffer) and read_more():  # type: ignore[union-attr]
            pass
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
    dialect, header_line = _find_header(read_head(path, encoding), recognise)
    header: list[str] = []
    length, last_line = 0, ""

    def measured(text: TextIO) -> Iterator[str]:
        nonlocal length, last_line
        for last_line in itertools.islice(lines(path, text), header_line - 1, None):
            if (length := length + len(last_line)) > MAX_RECORD:
                raise too_long(f"{path}, line {line}")
            yield last_line

    with open_text(path, encoding) as text:
        reader = csv.reader(measured(text), strict=True, **dialect)
        while True:
            line, length = header_line + reader.line_num, 0
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:  # what follows an unclosed quote cannot be trusted, so this is never skipped
                raise InputError(
                    f"{path}, line {line}: a quote is out of place or never closed ({error}). "
                    'Put the cell in quotes, and write a quote inside it as "".'
                ) from None
            if any(UNDECODABLE in cell for cell in cells):
                if not header:
                    raise InputError(f"{path}, line {line}: {undecodable(encoding)}.")
                yield line, Malformed(undecodable(encoding))
            elif not header:
                header, line_end = [cell.strip() for cell in cells], last_line[len(last_line.rstrip("\r\n")) :] or "\n"
                width = len(",".join("x" if name else "" for name in header).rstrip(",").split(","))
                names = [name if name not in header[:n] else f"{name} " for n, name in enumerate(header)]
            elif not any(map(str.strip, cells)) or [cell.lstrip("\ufeff").strip() for cell in cells] == header:
                continue
            elif len(cells) < width or any(map(str.strip, cells[len(header) :])):
                count = f"the row has {len(cells)} fields and the header has {len(header)}"
                yield line, Malformed(f"{count}. Fill every column, and quote cells that hold {dialect['delimiter']!r}")
            else:  # a program that changed the rows' line ends changed those inside cells too
                yield line, {name: cell.replace(line_end, "\n") for name, cell in zip(names, cells, strict=False)}


def _find_header(head: str, recognise: Recognise) -> tuple[dict[str, Any], int]:
    """The table's dialect and its header's line: the row with most names in use, or failing that the widest."""
    head_lines = list(io.StringIO(head, newline=""))
    candidates = []
    for delimiter, (number, line) in itertools.product(",;\t|", enumerate(head_lines[:50])):
        cells = [cell for cell in next(csv.reader([line], delimiter=delimiter)) if cell.strip()]
        known = recognise(cells)
        # A table of one column has no separator, so its cells may hold any: choose one that they do not hold.
        clean = len(cells) > 1 or delimiter not in head
        candidates.append(((known, known > 0 or len(cells) > 1, bool(cells), -number, len(cells), clean), delimiter))
    rank, delimiter = max(candidates, key=lambda candidate: candidate[0], default=((0,) * 6, ","))
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t":  # many tab-separated files know no quoting: a quote is then a character like any other
        try:
            list(csv.reader(head_lines[-rank[3] :], strict=True, **dialect))
        except csv.Error as error:
            if "expected after" in str(error):
                dialect["quoting"] = csv.QUOTE_NONE
    return dialect, 1 - rank[3]


def parquet_rows(path: str) -> Stored:
    """Rows count from 1, in place of lines."""
    import pyarrow
    from pyarrow import parquet

    try:
        with open_binary(path) as file, parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            groups = [table.metadata.row_group(n) for n in range(table.num_row_groups)]
            claimed = sum(max(group.total_byte_size, group.num_rows) for group in groups)
            if claimed > max(MAX_RECORD, MAX_EXPANSION * total_bytes([path])):
                raise InputError(
                    f"{path}: claims to expand to more than the limit of {MAX_EXPANSION} times its size. "
                    "If that is right, save it without compression."
                )
            batches = table.iter_batches(batch_size=64, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        read_head(path, None) if total_bytes([path]) < 1024 and "magic" in str(error) else None
        raise InputError(
            f"{path}: not a whole Parquet file ({str(error).strip()}). Copy or download it again."
        ) from error
