"""Telling a file's format, and reading those that are nothing but text: plain text and FASTA."""

import re
from collections.abc import Iterator
from typing import Literal

from treadle.data.read.decoding import (
    HEAD,
    MAX_RECORD,
    UNDECODABLE,
    Malformed,
    NumberedRows,
    lines,
    open_text,
    read_head,
    too_long,
    undecodable,
)
from treadle.data.read.sources import open_binary, suffix
from treadle.errors import InputError

PIECE = 4 << 20
"""Characters of plain text that are read at once."""

Format = Literal["text", "json", "table", "parquet", "fasta"]
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".fas"), "fasta"),
}
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')  # an object's first key, perhaps within an array
_FASTA_START = re.compile(r">\S[^\r\n]*[\r\n]+[A-Z]{20,}\*?[\r\n]")  # a name, then a line of residues


def format_of(path: str, encoding: str | None = None) -> Format:
    """By content where that is unmistakable, else by the file's name."""
    with open_binary(path) as file:
        if file.read(5) == b"PAR1\x15":
            return "parquet"
    head = read_head(path, encoding).lstrip()
    if _JSON_START.match(head):
        return "json"
    if suffix(path) not in SUFFIXES and _FASTA_START.match(head):
        return "fasta"
    if not head and suffix(path) == ".parquet":
        return "text"  # which is then reported as empty, not as damaged
    return SUFFIXES.get(suffix(path), "text")


def text_pieces(path: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    """A plain text file, a few MB at a time, with LF for CRLF."""
    with open_text(path, encoding) as text:
        line = 1
        rest = ""
        block = text.read(PIECE)
        line_end = "\r\n" if "\n" in block else "\r"  # beside other line ends, a lone CR is a character
        while block:
            piece = rest + block
            block = text.read(PIECE)
            cut = _word_boundary(piece) if block else len(piece)
            rest = piece[cut:]
            piece = piece[:cut].replace("\r\n", "\n").replace(line_end, "\n")
            if UNDECODABLE in piece:
                line += piece.count("\n", 0, piece.index(UNDECODABLE))
                raise InputError(f"{path}, line {line}: {undecodable(encoding)}.")
            yield line, piece
            line += piece.count("\n")


def line_rows(path: str, encoding: str | None) -> NumberedRows:
    """A text for each line that is not blank."""
    with open_text(path, encoding) as text:
        for number, line in enumerate(lines(path, text), 1):
            if UNDECODABLE in line:
                yield number, Malformed(undecodable(encoding))
            elif line.strip():
                yield number, {"text": line.rstrip("\r\n")}


def _word_boundary(piece: str) -> int:
    """A late place at which tokenizers split anyway: before a lone space, or failing that after a line."""
    start = max(0, len(piece) - HEAD)
    for pattern in (r"(?s).*\w(?= \w)", r"(?s).*\n(?=\S)"):
        if match := re.match(pattern, piece[start:]):
            return start + match.end()
    if piece.endswith("\r"):  # its LF may begin the next block
        return len(piece) - 1
    return len(piece)


def fasta_rows(path: str, encoding: str | None) -> NumberedRows:
    header: str | None = None
    header_line = 0
    parts: list[str] = []
    length = 0
    with open_text(path, encoding) as text:
        for number, line in enumerate(lines(path, text), 1):
            line = line.lstrip("\ufeff").strip()
            if line.startswith(">"):
                if header is not None:
                    yield header_line, _fasta_row(header, parts, encoding)
                header = line[1:].strip()
                header_line = number
                parts = []
                length = 0
            elif line and not line.startswith((";", "#")):
                if header is None:
                    raise InputError(f"{path}, line {number}: FASTA starts with a >NAME line. Remove what precedes it.")
                parts.append("".join(line.split()))
                length += len(line)
                if length > MAX_RECORD:
                    raise too_long(f"{path}, line {header_line}")
    if header is not None:
        yield header_line, _fasta_row(header, parts, encoding)


def _fasta_row(header: str, parts: list[str], encoding: str | None) -> dict[str, str] | Malformed:
    sequence = "".join(parts).removesuffix("*")  # the stop codon
    if UNDECODABLE in header or UNDECODABLE in sequence:
        return Malformed(undecodable(encoding))
    if stray := re.search(r"[^A-Za-z*.-]", sequence):
        return Malformed(f"the sequence holds {stray[0]!r}, which is not a residue. Mend it")
    return {"id": header, "text": sequence.upper()}
