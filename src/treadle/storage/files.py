"""Writing local files and folders whole or not at all, and reading small files with clear errors.

What a command writes for the user goes through `outputs` instead.
"""

import errno
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from treadle.errors import InputError

PARTIAL = ".partial"
CACHE_PREFIX = "treadle-"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""A full disk, a quota, and a limit on the size of a file."""


def cache_folder() -> Path:
    return Path(os.environ.get("TREADLE_CACHE") or platformdirs.user_cache_dir("treadle"))


def cache_path(kind: str, name: str) -> Path:
    """For a file or scratch folder that `cached` does not manage. `cache clear` knows it as ours by the prefix."""
    return cache_folder() / kind / f"{CACHE_PREFIX}{name}"


def check_is_utf8(path: Path) -> None:
    """For where a model lies. Data may have any name, but the libraries that store models take only UTF-8."""
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{path.absolute()}: this path is not UTF-8, and a model cannot be read from such a place. Rename it."
        ) from None


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # some file systems have no links
        shutil.copyfile(source, target)


@contextmanager
def naming_full_disk(path: object) -> Iterator[None]:
    """Around writing to `path`. The system's error for a write that finds no room does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno is None and "requested and" in str(error):  # numpy's words for it
            raise OSError(errno.ENOSPC, f"it was cut short ({error})", str(path)) from error
        if error.errno in NO_ROOM and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file or folder whole or not at all.

    Yields a scratch path beside `path`, where the block creates the file or folder. If the block succeeds, that
    replaces all that was at `path`. If it fails, `path` stays as it was.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}{PARTIAL}")
    old = path.with_name(f".{path.name}.old")
    remove(scratch)  # left by a process that was killed
    try:
        with naming_full_disk(path):
            yield scratch
        if path.is_dir():  # a rename cannot replace a folder
            remove(old)
            path.rename(old)
        scratch.replace(path)
        remove(old)
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    """A byte of a file name that is not UTF-8 is written as \\udce9, which JSON reads back as it was."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def to_json(value: Any, **options: Any) -> str:
    """For other programs to read. Python's own `json.dumps` would write NaN, which is not JSON."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:  # rare, and visiting every value first would be slow
        return json.dumps(without_nan(value), **options)


def without_nan(value: Any) -> Any:
    """JSON has neither NaN nor infinity, so they become null, at any depth."""
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte order mark names. Its codec removes the mark."""
    encoding = json.detect_encoding(start)
    return encoding if encoding in ("utf-8-sig", "utf-16", "utf-32") else None  # any other answer is a guess


def read_text(path: Path) -> str:
    """A small text file: UTF-8 unless a byte order mark says otherwise, with any line ends."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    encoding = marked_encoding(raw) or "utf-8"
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend or restore it.") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: the JSON is nested too deeply, or has a number too long. Mend it.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object, found {type(value).__name__}. Mend or restore it.")
    return value


def check_format(content: dict[str, Any], newest: int, place: object) -> None:
    """Refuse what a later treadle wrote. Something without a version is of version 1."""
    version = content.get("format_version", 1)
    if not isinstance(version, int) or version > newest:
        raise InputError(f"{place} has format version {version}, and this treadle reads up to {newest}. Upgrade it.")
