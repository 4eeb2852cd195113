"""From a file's bytes to its characters. All compression and every encoding is undone here, in `open_text`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TextIO

import filetype
from xopen import xopen

from treadle.data.read.sources import open_binary
from treadle.errors import InputError, SettingsError
from treadle.storage.files import marked_encoding

MAX_RECORD = 64 << 20
"""Characters in one record, line or JSON document."""
MAX_EXPANSION = 200
"""How many times its size a compressed file may grow, once past MAX_RECORD. Text grows 3 to 10 times."""
HEAD = 1 << 16
"""Characters from which a file's format and a table's header are told."""
_LOOK_AHEAD = 600_000
"""Compressed bytes: more than could grow to MAX_RECORD within the limit, and than a decompressor takes at once."""


class Malformed(Exception):
    """One record is wrong, and the next may be sound. The message gives the cause and the fix, without the place."""

    cells: dict[str, Any] | None = None
    """What a table's row holds, as far as that can be told."""


class NotText(InputError):
    """A file that holds neither text nor records, such as a picture."""

    def __init__(self, path: str, what: str, advice: str) -> None:
        super().__init__(f"{path} is {what}. {advice}")
        self.what = what


NumberedRows = Iterator[tuple[int, Any]]
"""A file's rows, each after the number of its first line. A `Malformed` stands in for a row that is wrong."""


def too_long(place: str) -> InputError:
    return InputError(f"{place}: a record is longer than the limit of {MAX_RECORD:,} characters. Split it.")


def too_expansive(path: str) -> InputError:
    return InputError(
        f"{path}: expands past the limit of {MAX_EXPANSION} times its size. If that is right, save it uncompressed."
    )


def check_growth(path: str, expanded: int, size: int) -> None:
    """Refuses a file of `size` bytes that expands to far more."""
    if expanded > max(MAX_RECORD, MAX_EXPANSION * size):
        raise too_expansive(path)


def undecodable(encoding: str | None) -> str:
    return (
        f"the bytes are not {encoding or 'UTF-8'} text. Save the file as UTF-8, or state its encoding, "
        "such as --encoding cp1252"
    )


def is_undecodable(text: str) -> bool:
    """Python keeps a byte that the encoding does not allow as half a character, so one record can be refused alone."""
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


class _CheckedBytes(io.RawIOBase):
    """A file's bytes after decompression. Refuses damage, and growth without end."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self.file = file
        self.decompressed: Any = xopen(file, "rb", threads=0)
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self.decompressed.readinto(buffer)
        except Exception as error:  # each decompressor has errors of its own
            raise InputError(
                f"{self.path}: the data is cut off or damaged ({error}). Copy or download it again."
            ) from error
        self.bytes_read += count
        if self.bytes_read > MAX_RECORD and self.bytes_read > MAX_EXPANSION * self.file.tell():
            raise too_expansive(self.path)
        return count


@contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[TextIO]:
    """The file's characters, line ends as stored. A byte order mark overrides `encoding`, and nothing is guessed."""
    with open_binary(path) as file:
        stream = io.BufferedReader(_CheckedBytes(path, file), 1 << 16)
        encoding = marked_encoding(stream.peek(4)) or encoding or "utf-8"
        try:
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
        except LookupError as error:
            message = f"--encoding {encoding} is not a known text encoding. Try cp1252 or utf-16-le."
            raise SettingsError(message) from error
        try:
            yield text
        except UnicodeError as error:
            raise InputError(f"{path}: {undecodable(encoding)}.") from error


def lines(path: str, text: TextIO) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_RECORD + 1):
        number += 1
        if len(line) > MAX_RECORD:
            raise too_long(f"{path}, line {number}")
        yield line.removeprefix("\ufeff")  # files that were joined by `cat` keep their marks


def read_head(path: str, encoding: str | None) -> str:
    with open_text(path, encoding) as text:
        return text.read(HEAD)


def check_expansion(path: str) -> None:
    """Refuses a small file that grows without end, before a parser spends minutes on its first 64 MB."""
    with open_binary(path) as file:
        stream = _CheckedBytes(path, file)
        while stream.decompressed is not file and file.tell() < _LOOK_AHEAD:
            if not stream.read(1 << 18):
                break


def check_is_text(path: str, head: str) -> None:
    """`head` is the start of the file, as decoded."""
    if head.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Fetch the data with: git lfs pull")
    start = head[:1024]
    known = filetype.guess(start.encode(errors="surrogateescape"))
    is_document = known is not None and known.extension in ("pdf", "rtf")  # these begin as text
    if "\0" not in start and not is_document:
        return
    if known is not None:
        advice = "Unpack it if it is an archive, or save it as CSV or text."
        raise NotText(path, f"a {known.extension} file, not text", advice)
    line = start.partition("\0")[0].count("\n") + 1
    raise NotText(
        path,
        "a binary file, or UTF-16 text without a byte order mark",
        f"Line {line} has a NUL character. Remove it if the file is text, or state the encoding, "
        "such as --encoding utf-16-le.",
    )
