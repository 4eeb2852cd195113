"""From what the user typed to files, local or remote, and the fingerprint of what they hold."""

import functools
import glob
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from treadle.errors import InputError, suggestion
from treadle.storage.cache import cached
from treadle.storage.files import marked_encoding
from treadle.storage.fingerprints import digest, file_digest
from treadle.storage.remote import (
    checksum_in,
    download,
    is_remote,
    is_remote_file,
    listed_files,
    patiently,
    reading,
    remote_info,
)

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")

_SIGNATURE = re.compile(r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|token|sig|se|st)=[^&]*", re.IGNORECASE)
"""The parts of a signed URL that change while its file does not."""
_NAMED = re.compile(r"(\w[^=*?]*)=(.+)", re.DOTALL)
_HUB = "hf://datasets/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.~/-]+)?")
_FILE_ENDING = re.compile(r"\.([a-z]{2,7}|h5|bz2|hdf5)$")
_LONGEST_NOTE = 16 << 20
_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json"
    r"|_success|thumbs\.db|desktop\.ini|~\$.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[str, ...]
    split: str | None = None
    """Of records that name their split, only those of this one belong to the source."""
    limit: int | None = None
    """Only the first this many records belong to it."""


@dataclass(frozen=True)
class Listing:
    """The files that one pattern stands for."""

    name: str
    """Of the source."""
    files: tuple[str, ...]
    root: str | None
    """The folder, if the pattern is one."""

    def relative(self, file: str) -> str:
        return file.removeprefix(self.root or "").replace(os.sep, "/").lstrip("/")


def find_sources(patterns: Sequence[str]) -> list[Source]:
    """A source for each file, folder, glob or URL, with all its splits. Patterns of one name are joined."""
    files_by_name: dict[str, list[str]] = {}
    for listing in find_listings(patterns):
        files_by_name.setdefault(listing.name, []).extend(listing.files)
    return [Source(name, tuple(files)) for name, files in files_by_name.items()]


def find_listings(patterns: Sequence[str]) -> list[Listing]:
    """NAME=PATH names a source, and OWNER/NAME is a dataset on the Hub unless it is a local path."""
    named_paths = [split_name(pattern) for pattern in patterns]
    names = {name for name, _ in named_paths if name is not None}
    listings = []
    for name, path in named_paths:
        if name is None:
            name = _unused_name(_default_name(path), names)
            names.add(name)
        # A file's name may be any bytes, but a source's is a key in config.toml and part of a seed.
        name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
        if _is_hub_name(path):
            files, root = _hub_files(path)
        elif is_remote(path):
            files, root = _remote_files(path)
        else:
            files = _local_files(path)
            root = os.path.expanduser(path) if os.path.isdir(os.path.expanduser(path)) else None
        listings.append(Listing(name, tuple(_without_dataset_notes(files)), root))
    return listings


def _is_hub_name(path: str) -> bool:
    """A name whose first part is a folder here, or that ends as a file's does, is a mistyped path."""
    if not _HUB_NAME.fullmatch(path) or os.path.exists(path.partition("/")[0]):
        return False
    return not _FILE_ENDING.search(path)


def _hub_files(name: str) -> tuple[list[str], str | None]:
    try:
        return _remote_files(_HUB + name)
    except InputError as error:
        raise InputError(
            f"{name}: no such file or folder, and it could not be read as a dataset on the Hub. {error} "
            "If the dataset is private or gated, run: hf auth login"
        ) from error


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)
    with reading(path) as file:
        return is_remote_file(file)


def read_note(path: str) -> str | None:
    """A small file that describes a dataset. None if there is none."""
    if not is_file(path):
        return None
    with open_binary(path) as stream:
        start = stream.read(_LONGEST_NOTE)
    return start.decode(marked_encoding(start) or "utf-8", "replace")


def _without_dataset_notes(files: list[str]) -> list[str]:
    """A folder of Dataset.save_to_disk also holds state.json, and may hold what `map` cached beside the data."""
    arrow_folders = {os.path.dirname(file) for file in files if suffix(file) == ".arrow"}
    saved_folders = {os.path.dirname(file) for file in files if os.path.basename(file) == "state.json"} & arrow_folders
    kept = []
    for file in files:
        folder, name = os.path.split(file)
        if folder not in saved_folders or not (name == "state.json" or name.startswith("cache-")):
            kept.append(file)
    return kept


def _unused_name(stem: str, taken: set[str]) -> str:
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def split_name(pattern: str) -> tuple[str | None, str]:
    named = _NAMED.fullmatch(pattern)
    if not named or is_remote(pattern) or os.path.exists(pattern) or glob.glob(pattern):  # a folder such as lang=en
        return None, pattern
    return named[1], named[2]


def absolute(pattern: str) -> str:
    """The same pattern, valid from any folder."""
    name, path = split_name(pattern)
    if _is_hub_name(path):
        path = _HUB + path
    if not is_remote(path):
        path = os.path.expanduser(path)
        is_relative_glob = not os.path.isabs(path) and not os.path.exists(path) and _WILDCARD.search(path)
        if is_relative_glob:  # the current folder's name may itself hold a wildcard
            path = os.path.join(glob.escape(os.getcwd()), _as_glob(path))
        path = os.path.abspath(path)
    return path if name is None else f"{name}={path}"


@functools.lru_cache(2**16)  # a start asks many times for each of thousands of files
def suffix(path: str) -> str:
    """In lower case, and apart from compression: ".jsonl" for part.JSONL.gz."""
    return _uncompressed(path).suffix.lower()


def _without_query(path: str) -> str:
    """A web address's query, as in t.csv?download=true, is no part of the file's name. Nor is its host."""
    return unquote(urlsplit(path).path) if _is_web_address(path) else path


def _is_web_address(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _uncompressed(path: str) -> PurePosixPath:
    plain = PurePosixPath(_without_query(path))
    return plain.with_suffix("") if plain.suffix.lower() in COMPRESSED_SUFFIXES else plain


def _default_name(path: str) -> str:
    """That of the folder or file. For a glob, what precedes the wildcard, or else the last folder without one."""
    if _is_hub_name(path.removeprefix(_HUB)):
        return path.partition("@")[0].rpartition("/")[2]
    if not is_remote(path):
        path = os.path.abspath(os.path.expanduser(path))
    if os.path.isdir(path):
        return Path(path).name or "data"
    if os.path.exists(path) or _is_web_address(path) or not _WILDCARD.search(path):
        return _uncompressed(path).stem or "data"
    *folders, last = PurePosixPath(path).parts
    prefix = _WILDCARD.split(last)[0].strip("-_.")
    if prefix:
        return prefix
    plain_folders = [name for name in folders if not re.search(r"[*?]", name)]
    return plain_folders[-1].replace("[[]", "[").strip("/") or "data"


def _as_glob(pattern: str) -> str:
    """Brackets are more often part of a folder's name than a set of characters."""
    escaped = pattern.replace("[", "[[]")
    if escaped != pattern and glob.glob(escaped, recursive=True):
        return escaped
    return pattern


def _is_data(relative: str) -> bool:
    parts = PurePosixPath(relative).parts
    hidden = any(part.startswith(".") or part in ("__MACOSX", "__pycache__") for part in parts)
    return not hidden and not _NOT_DATA.fullmatch(parts[-1])


def _files_below(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        return  # a link back up would repeat the data
    try:
        entries = [entry for entry in os.scandir(folder) if _is_data(entry.name)]
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check its permissions.") from error
    for entry in entries:
        if entry.is_dir():
            yield from _files_below(entry.path, above | {real})
        else:
            yield entry.path


def _local_files(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        if not os.path.isfile(pattern):
            raise InputError(f"{pattern} is a pipe or a device, and data is read more than once. Save it to a file.")
        return [pattern]
    matches = [pattern]
    if not os.path.isdir(pattern):
        matches = sorted(glob.glob(_as_glob(pattern), recursive=True))
    files = []
    for match in matches:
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


def _remote_files(url: str) -> tuple[list[str], str | None]:
    """The files, and the URL as theirs begin if it is a folder's."""
    if _is_web_address(url):  # a web address is one file, and its ? is no wildcard
        return [url], None
    listed_files.pop(url, None)
    with reading(url) as path:
        found: dict[str, Any] = {}
        root = None
        if _WILDCARD.search(path.path):
            for name, info in patiently(lambda: path.fs.glob(path.path, detail=True), url).items():
                if not _is_data(Path(name).name):
                    continue
                if info["type"] == "directory":
                    found |= _remote_files_below(path.fs, name)
                elif not name.endswith("/"):
                    found[name] = info
        elif is_remote_file(path) and not path.is_dir():
            return [url], None
        else:
            found = _remote_files_below(path.fs, path.path)
            root = path.fs.unstrip_protocol(path.path.rstrip("/"))
            if url.startswith(_HUB):
                # A loading script is not data.
                found = {name: info for name, info in found.items() if not name.endswith(".py")}
        if not found:
            raise InputError(f"{url}: no file matches. Check the address and your access.")
        files = {path.fs.unstrip_protocol(name): found[name] for name in sorted(found)}
    listed_files.update(files)
    return list(files), root


def _remote_files_below(fs: Any, folder: str) -> dict[str, Any]:
    """With what the store says of each."""
    found = {}
    for name, info in patiently(lambda: fs.find(folder, detail=True), folder).items():
        marks_folder = name.endswith("/") or name == folder  # as a bucket's console makes them
        if not marks_folder and _is_data(os.path.relpath(name, folder)):
            found[name] = info
    return found


def open_binary(path: str) -> BinaryIO:
    if _is_web_address(path):  # data is read more than once, and many servers cannot send a part of a file
        return local_copy(path).open("rb")
    if is_remote(path):
        with reading(path) as file:
            return file.open("rb")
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


def cache_key(files: Sequence[str]) -> str:
    """For caching what is made of these files: their contents, and their suffixes, which decide how they are parsed."""
    # A web server's ETag tells the versions of one address apart, and two addresses may have the same.
    addresses = [_SIGNATURE.sub("", path) for path in files if _is_web_address(path)]
    return digest(fingerprint(files), [suffix(path) for path in files], addresses)


def _local_digest(path: str) -> str:
    try:
        return file_digest(Path(path))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from error


def _checksum(url: str) -> str | None:
    return checksum_in(remote_info(url))


def _remote_digest(url: str) -> str:
    if checksum := _checksum(url):
        return checksum
    with open_binary(url) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


@functools.cache
def _downloaded_now(url: str) -> Path:
    """Nothing tells whether the file has changed since an earlier command, so each command fetches it, once."""
    copy = Path(_scratch().name) / (digest(url)[:32] + suffix(url))
    with reading(url) as file:
        download(file, copy)
    return copy


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    """Removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="treadle-")


def local_copy(path: str) -> Path:
    """The file itself, or a cached download of it."""
    if not is_remote(path):
        return Path(path)
    name = "download" + suffix(path)

    if _is_web_address(path) and _checksum(path) is None:
        return _downloaded_now(path)

    def fill(folder: Path) -> None:
        with reading(path) as file:
            download(file, folder / name)

    return cached("downloads", cache_key([path]), fill) / name
