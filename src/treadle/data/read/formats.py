"""Telling a file's format, and reading those that are nothing but text: plain text and FASTA."""

import re
from collections.abc import Iterator
from typing import Literal

from treadle.data.read.decoding import (
    HEAD,
    MAX_RECORD,
    Malformed,
    NumberedRows,
    check_is_text,
    is_undecodable,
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

Format = Literal["text", "json", "table", "parquet", "arrow", "sheets", "fasta"]
NEWER_FASTA_SUFFIXES = (".ffn", ".frn", ".mpfa", ".fsa", ".pep")
"""The first version of the reader told these by their content alone."""
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "sheets"),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".fas", *NEWER_FASTA_SUFFIXES), "fasta"),
}
TOKEN_SUFFIXES = (".bin", ".h5", ".hdf5", ".idx", ".npy")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')  # an object's first key, perhaps within an array
_FASTA_START = re.compile(r">\S[^\r\n]*[\r\n]+[A-Z]{20,}\*?[\r\n]")  # a name, then a line of residues


def format_of(path: str, encoding: str | None = None) -> Format:
    """By content where that is unmistakable, else by the file's name."""
    named = SUFFIXES.get(suffix(path))
    with open_binary(path) as file:
        start = file.read(5)
    if start == b"PAR1\x15":
        return "parquet"
    head = read_head(path, encoding)
    is_binary = "\0" in head
    if is_binary and named in ("parquet", "arrow", "sheets"):
        return named
    if is_binary and suffix(path) in TOKEN_SUFFIXES:
        raise InputError(
            f"{path} seems to hold token ids. Only `train` and `eval` of a language model read those, "
            "from an HDF5 or .bin file. Give text or records, or save the ids as one of those."
        )
    check_is_text(path, head)
    head = head.lstrip()
    if _JSON_START.match(head):
        return "json"
    if named is None and begins_as_fasta(head):
        return "fasta"
    if not head:
        return "text"  # which is then reported as empty, not as damaged
    if named == "sheets":
        return "table"  # many programs export a text table under such a name
    return named or "text"


def begins_as_fasta(head: str) -> bool:
    return _FASTA_START.match(head.lstrip()) is not None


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
            if is_undecodable(piece):
                line += list(map(is_undecodable, piece.split("\n"))).index(True)
                raise InputError(f"{path}, line {line}: {undecodable(encoding)}.")
            yield line, piece
            line += piece.count("\n")


def line_rows(path: str, encoding: str | None, keep_blank: bool) -> NumberedRows:
    """A text for each line."""
    with open_text(path, encoding) as text:
        for number, line in enumerate(lines(path, text), 1):
            if is_undecodable(line):
                yield number, Malformed(undecodable(encoding))
            elif keep_blank or line.strip():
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
            line = line.strip()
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
    if is_undecodable(header + sequence):
        return Malformed(undecodable(encoding))
    if stray := re.search(r"[^A-Za-z*.-]", sequence):
        return Malformed(f"the sequence holds {stray[0]!r}, which is not a residue. Mend it")
    return {"id": header, "text": sequence.upper()}
