"""From what the user typed to files, local or remote, and the fingerprint of what they hold."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from treadle.errors import InputError, TreadleError, import_extra, suggestion
from treadle.storage.files import cache_folder, replacing, write_text

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
REMEMBER_ABOVE = 256 << 20
"""Bytes. A larger local file is hashed once, until it is next written to."""

_URL = re.compile(r"([a-z][a-z0-9+]*)://")
_NAMED = re.compile(r"(\w[^=*?]*)=(.+)", re.DOTALL)
_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst))?|dataset_infos?\.json|_success|thumbs\.db|desktop\.ini|~\$.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[str, ...]


def find_sources(patterns: Sequence[str]) -> list[Source]:
    """A source for each file, folder, glob or URL. NAME=PATH names one, and patterns of one name are joined."""
    parts = [split_name(pattern) for pattern in patterns]
    given = {name for name, _ in parts}
    found: dict[str, list[str]] = {}
    for name, path in parts:
        if name is None:
            name = stem = _default_name(path)
            number = 1
            while name in found or name in given:
                number += 1
                name = f"{stem}-{number}"
        found.setdefault(name, []).extend(_remote_files(path) if is_remote(path) else _local_files(path))
    return [Source(name, tuple(files)) for name, files in found.items()]


def split_name(pattern: str) -> tuple[str | None, str]:
    named = _NAMED.fullmatch(pattern)
    if not named or is_remote(pattern) or os.path.exists(pattern) or glob.glob(pattern):  # a folder such as lang=en
        return None, pattern
    return named[1], named[2]


def absolute(pattern: str) -> str:
    """The same pattern, valid from any folder."""
    name, path = split_name(pattern)
    if not is_remote(path):
        path = os.path.expanduser(path)
        literal = os.path.isabs(path) or os.path.exists(path) or not _WILDCARD.search(path)
        path = os.path.abspath(path if literal else os.path.join(glob.escape(os.getcwd()), _as_glob(path)))
    return path if name is None else f"{name}={path}"


def is_remote(path: str) -> bool:
    return bool(_URL.match(path))


def suffix(path: str) -> str:
    """In lower case, and apart from compression: ".jsonl" for part.JSONL.gz."""
    return _uncompressed(path).suffix.lower()


def _uncompressed(path: str) -> PurePosixPath:
    plain = PurePosixPath(path)
    return plain.with_suffix("") if plain.suffix.lower() in COMPRESSED_SUFFIXES else plain


def _default_name(path: str) -> str:
    path = path if is_remote(path) else os.path.abspath(os.path.expanduser(path))
    if os.path.isdir(path):
        return Path(path).name or "data"
    if os.path.exists(path) or not _WILDCARD.search(path):
        return _uncompressed(path).stem or "data"
    *folders, last = PurePosixPath(path).parts
    names = [name.replace("[[]", "[") for name in folders if not re.search(r"[*?]", name)]
    return _WILDCARD.split(last)[0].strip("-_.") or names[-1].strip("/") or "data"


def _as_glob(pattern: str) -> str:
    """Brackets are more often part of a folder's name than a set of characters."""
    escaped = pattern.replace("[", "[[]")
    return escaped if escaped != pattern and glob.glob(escaped, recursive=True) else pattern


def _is_data(relative: str) -> bool:
    parts = PurePosixPath(relative).parts
    hidden = any(part.startswith(".") or part in ("__MACOSX", "__pycache__") for part in parts)
    return not hidden and not _NOT_DATA.fullmatch(parts[-1])


def _files_below(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        return  # a link back up would repeat the data
    try:
        entries = [entry for entry in os.scandir(folder) if _is_data(entry.name)]
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check its permissions.") from error
    for entry in entries:
        yield from _files_below(entry.path, above | {real}) if entry.is_dir() else [entry.path]


def _local_files(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        if not os.path.isfile(pattern):
            raise InputError(f"{pattern} is a pipe or a device, and data is read more than once. Save it to a file.")
        return [pattern]
    files = []
    for match in [pattern] if os.path.isdir(pattern) else sorted(glob.glob(_as_glob(pattern), recursive=True)):
        if os.path.isdir(match):
            files += sorted(_files_below(match))
        elif _is_data(os.path.basename(match)):
            files.append(match)
    # A dangling link stays, to be refused by name when it is read.
    files = [file for file in dict.fromkeys(files) if os.path.isfile(file) or not os.path.exists(file)]
    if files:
        return files
    if os.path.isdir(pattern):
        raise InputError(f"{pattern}: the folder is empty, or holds only hidden files and notes. Check the path.")
    if _WILDCARD.search(pattern):
        raise InputError(f"{pattern}: no file matches. Check the pattern.")
    nearby = glob.glob(os.path.join(glob.escape(os.path.dirname(pattern)), "*"))[:1000]
    raise InputError(f"{pattern}: no such file or folder. {suggestion(pattern, nearby) or 'Check the path.'}")


@contextmanager
def _remote(url: str) -> Iterator[tuple[Any, str]]:
    """The URL's file system and its path there."""
    import fsspec

    protocol = url.partition("://")[0]
    if protocol in EXTRAS:
        import_extra(*EXTRAS[protocol], f"Reading {url}")
    try:
        yield fsspec.core.url_to_fs(url)
    except TreadleError:
        raise
    except Exception as error:  # every store has errors of its own
        raise InputError(
            f"{url}: cannot be read ({type(error).__name__}: {error}). Check the address, the network and your access."
        ) from error


def _remote_files(url: str) -> list[str]:
    with _remote(url) as (store, path):
        if url.startswith("http") or (not _WILDCARD.search(path) and store.isfile(path)):
            return [url]
        if _WILDCARD.search(path):
            matches = store.glob(path, detail=True)
            names = [name for name in matches if matches[name]["type"] == "file" and _is_data(Path(name).name)]
        else:
            names = [name for name in store.find(path) if _is_data(os.path.relpath(name, path))]
        if not names:
            raise InputError(f"{url}: no file matches. Check the address and your access.")
        return [store.unstrip_protocol(name) for name in sorted(names)]


def open_binary(path: str) -> BinaryIO:
    if is_remote(path):
        with _remote(path) as (store, name):
            return store.open(name, "rb")
    try:
        return open(path, "rb")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from error


def total_bytes(files: Sequence[str]) -> int:
    def size(path: str) -> int:
        with open_binary(path) as file:
            return file.seek(0, os.SEEK_END)

    return sum(map(size, files))


def fingerprint(files: Sequence[str]) -> str:
    """A hash of the files' contents, in order. Their names do not count."""
    digests = (_remote_digest(path) if is_remote(path) else _local_digest(path) for path in files)
    return hashlib.sha256("\n".join(digests).encode()).hexdigest()[:32]


def _digest(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()


def _local_digest(path: str) -> str:
    with open_binary(path) as file:
        status = os.fstat(file.fileno())
        if status.st_size <= REMEMBER_ABOVE:
            return _digest(file)
        # A program can put the modification time back, but not the change time.
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        with _cache_entry("digests", "-".join(map(str, key))) as memo:
            if not memo.exists():
                write_text(memo, _digest(file))
            return memo.read_text()


def _remote_digest(url: str) -> str:
    with _remote(url) as (store, path):
        facts = store.info(path)
        checksum = next((facts[key] for key in ("md5Hash", "crc32c", "ETag", "blob_id") if facts.get(key)), None)
        if checksum:
            return f"{facts['size']}:{checksum}"
        with store.open(path, "rb") as file:
            return _digest(file)


@contextmanager
def _cache_entry(folder: str, name: str) -> Iterator[Path]:
    """A path in the cache that no other process is filling."""
    from filelock import FileLock

    path = cache_folder() / folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        yield path


def local_copy(path: str) -> Path:
    """The file itself, or a cached download of it."""
    if not is_remote(path):
        return Path(path)
    with _cache_entry("downloads", fingerprint([path]) + suffix(path)) as copy:
        if not copy.exists():
            with _remote(path) as (store, name), replacing(copy) as scratch:
                store.get_file(name, str(scratch))
        return copy
