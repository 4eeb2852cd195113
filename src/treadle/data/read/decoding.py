"""From a file's bytes to its characters: compression, encodings, and what is not text at all."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TextIO

from treadle.data.read.sources import open_binary
from treadle.errors import InputError, SettingsError

MAX_RECORD = 64 << 20
"""Characters in one record, line or JSON document."""
MAX_EXPANSION = 200
"""How many times its size a compressed file may grow, once past MAX_RECORD. Text grows 3 to 10 times."""
HEAD = 1 << 16
"""Characters from which a file's format and a table's header are told."""

UNDECODABLE = "\udcff"
"""Stands for bytes that the encoding does not allow, so that one record can be refused and the next still read."""
codecs.register_error("treadle-mark", lambda error: (UNDECODABLE, error.end))

_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # before UTF-16, whose mark is the start of this one
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_NOT_TEXT = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with: git lfs pull",
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or text.",
    rb"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or text.",
    rb"%PDF-": "a PDF. Save its text as a text file.",
    rb"\{\\rtf": "rich text. Save it as plain text.",
    rb".{257}ustar[ \0]": "a tar archive. Unpack it.",
    rb"\x89HDF|\x88\xd8\x34\x01": "a file of token ids, which only `train` and `eval` of a language model read.",
    rb"PAR1\x15": "a compressed Parquet file. Decompress it.",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet, with Dataset.to_parquet.",
}


class Malformed(Exception):
    """One record is wrong, and the next may be sound. The message gives the cause and the fix, without the place."""


NumberedRows = Iterator[tuple[int, Any]]
"""A file's rows, each after the number of its first line. A `Malformed` stands in for a row that is wrong."""


def too_long(place: str) -> InputError:
    return InputError(f"{place}: a record is longer than the limit of {MAX_RECORD:,} characters. Split it.")


def too_expansive(path: str) -> InputError:
    return InputError(
        f"{path}: expands past the limit of {MAX_EXPANSION} times its size. If that is right, save it uncompressed."
    )


def undecodable(encoding: str | None) -> str:
    return (
        f"the bytes are not {encoding or 'UTF-8'} text. Save the file as UTF-8, or state its encoding, "
        "such as --encoding cp1252"
    )


class _CheckedDecompressor(io.RawIOBase):
    """Refuses damage, and growth without end."""

    def __init__(self, path: str, compressed: BinaryIO, decompressor: Any) -> None:
        self.path = path
        self.compressed = compressed
        self.decompressor = decompressor
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            block = self.decompressor.read(len(buffer))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(
                f"{self.path}: the compressed data is cut off or damaged ({error}). Copy or download it again."
            ) from error
        self.bytes_read += len(block)
        if self.bytes_read > MAX_RECORD and self.bytes_read > MAX_EXPANSION * self.compressed.tell():
            raise too_expansive(self.path)
        buffer[: len(block)] = block
        return len(block)


def _decompressor(file: BinaryIO) -> Any:
    magic = file.read(10)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if re.match(rb"BZh\d1AY&SY", magic):
        return bz2.BZ2File(file)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):  # a frame, or a skippable one before it
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    return None


def _decompressed(path: str, file: BinaryIO) -> BinaryIO:
    """The file itself, if it is not compressed."""
    decompressor = _decompressor(file)
    if decompressor is None:
        return file
    return io.BufferedReader(_CheckedDecompressor(path, file, decompressor), 1 << 16)


def _first_bytes(path: str) -> bytes:
    """After decompression. Refuses a file that is known not to be data."""
    with open_binary(path) as raw:
        file = _decompressed(path, raw)
        start = file.read(1024)
        if file is not raw:
            # Run ahead of the parsers, so that a small file which grows without end is refused before any record.
            while raw.tell() * MAX_EXPANSION <= MAX_RECORD:
                if not file.read(1 << 18):
                    break
    for signature, description in _NOT_TEXT.items():
        if re.match(signature, start, re.DOTALL):
            raise InputError(f"{path} is {description}")
    return start


def _marked_encoding(start: bytes) -> str | None:
    for encoding, marks in _MARKS.items():
        if start.startswith(marks):
            return encoding
    return None


@contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[TextIO]:
    """The file's characters, line ends as stored. A byte order mark overrides `encoding`, and nothing is guessed."""
    start = _first_bytes(path)
    encoding = _marked_encoding(start) or encoding or "utf-8"
    try:
        start_text = start.decode(encoding, "replace")
    except (LookupError, UnicodeError) as error:
        raise SettingsError(f"--encoding {encoding} is not a known text encoding. Try cp1252 or utf-16-le.") from error
    if "\0" in start_text:
        raise InputError(
            f"{path} holds NUL bytes: it is a binary file, or UTF-16 text without a byte order mark. "
            "Give a text file, or state the encoding, such as --encoding utf-16-le."
        )
    with open_binary(path) as file:
        try:
            yield io.TextIOWrapper(_decompressed(path, file), encoding, errors="treadle-mark", newline="")
        except UnicodeError as error:  # some codecs bypass the handler
            raise InputError(f"{path}: {undecodable(encoding)}.") from error


def lines(path: str, text: TextIO) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_RECORD + 1):
        number += 1
        if len(line) > MAX_RECORD:
            raise too_long(f"{path}, line {number}")
        yield line


def read_head(path: str, encoding: str | None) -> str:
    with open_text(path, encoding) as text:
        return text.read(HEAD)
