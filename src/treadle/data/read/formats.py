"""Telling a file's format, and reading those that are nothing but text: plain text and FASTA."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from treadle.data.read.decoding import (
    HEAD,
    MAX_RECORD,
    UNDECODABLE,
    Malformed,
    ModelFiles,
    lines,
    open_text,
    read_head,
    too_long,
    undecodable,
)
from treadle.data.read.sources import open_binary, suffix
from treadle.errors import InputError

PIECE = 4 << 20

Format = Literal["text", "json", "table", "parquet", "fasta"]
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".fas"), "fasta"),
}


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
    if not head and suffix(path) == ".parquet":
        return "text"  # which is then reported as empty, not as damaged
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


def line_rows(path: str, encoding: str | None) -> ModelFiles:
    """A text for each line that is not blank."""
    with open_text(path, encoding) as text:
        for number, line in enumerate(lines(path, text), 1):
            if line.strip():
                yield number, Malformed(undecodable(encoding)) if UNDECODABLE in line else {"text": line.rstrip("\r\n")}


def _word_boundary(piece: str) -> int:
    """A late place at which tokenizers split anyway: before a lone space, or failing that after a line."""
    start = max(0, len(piece) - HEAD)
    for pattern in (r"(?s).*\w(?= \w)", r"(?s).*\n(?=\S)"):
        if found := re.match(pattern, piece[start:]):
            return start + found.end()
    return len(piece) - piece.endswith("\r")


def fasta_rows(path: str, encoding: str | None) -> ModelFiles:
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
