"""Buckets and other URLs, through universal_pathlib. The functions that take a `Folder` also work on a disk."""

import errno
import json
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from treadle.errors import InputError, TreadleError, import_extra, notice
from treadle.storage.files import read_json, remove, write_json

if TYPE_CHECKING:
    from upath import UPath

Folder: TypeAlias = "Path | UPath"
"""A folder or file: a `Path` on a disk, a `UPath` in a bucket."""

T = TypeVar("T")

PATIENCE_SECONDS = 300
FIRST_PAUSE_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 20

_URL = re.compile(r"[a-z][a-z0-9+]*://")
_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
"""For a protocol, the module that speaks it and the extra that installs that."""

listed_files: dict[str, dict[str, Any]] = {}
"""By URL, what the latest listing said of a file. That saves a request for each. Every command lists anew."""


def is_remote(name: str) -> bool:
    return bool(_URL.match(name))


def is_bucket(name: str | Path) -> bool:
    return is_remote(str(name)) and not str(name).startswith("http")


def is_object_store(name: str) -> bool:
    """Such a store is made for very many small requests. The Hub and web servers limit them."""
    return is_remote(name) and name.partition("://")[0] in _EXTRAS


def remote_path(url: str, **options: Any) -> "UPath":
    """`options` go to the URL's fsspec file system."""
    from upath import UPath  # slow to import, and most commands never need it

    protocol = url.partition("://")[0]
    if protocol in _EXTRAS:
        module, extra = _EXTRAS[protocol]
        import_extra(module, extra, f"Reaching {url}")
    return UPath(url, **options)


@contextmanager
def store_errors(path: Folder) -> Iterator[None]:
    """Goes round any use of a `UPath`. Each store has errors of its own, which become a plain OSError."""
    try:
        yield
    except (FileNotFoundError, TreadleError):
        raise
    except Exception as error:
        if isinstance(path, Path):
            raise
        raise OSError(f"{type(error).__name__}: {error}") from error


@contextmanager
def reading(url: str) -> Iterator["UPath"]:
    """Yields the URL as a path. If the store fails, the user is told which data could not be read."""
    try:
        path = remote_path(url, use_listings_cache=False)  # a file may have been added since
        with store_errors(path):
            yield path
    except FileNotFoundError as error:
        raise InputError(f"{url}: cannot be read (not found). Check the address and your access.") from error
    except (OSError, ValueError) as error:  # ValueError: an unknown protocol
        raise InputError(f"{url}: cannot be read ({error}). Check the address, the network and your access.") from error


def is_busy(error: Exception) -> bool:
    """As s3fs reports a 503."""
    return getattr(error, "errno", None) == errno.EBUSY


def patiently(request: Callable[[], T], url: str, is_transient: Callable[[Exception], bool] = is_busy) -> T:
    """Retry a request with exponential backoff, for as long as its errors are transient.

    A store's own library gives up after three tries in a few seconds, which would soon end a run of weeks.
    """
    deadline = time.monotonic() + PATIENCE_SECONDS
    pause = FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except Exception as error:
            if not is_transient(error) or time.monotonic() > deadline:
                raise
            if pause < LONGEST_PAUSE_SECONDS <= 2 * pause:
                notice(f"{url} cannot be read ({error}). Trying again, for up to {PATIENCE_SECONDS} seconds in all.")
        time.sleep(pause * random.uniform(0.5, 1))  # so that the ranks do not all come back at once
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def is_remote_file(path: "UPath") -> bool:
    """`UPath.is_file` takes a failed request for a no."""
    try:
        return patiently(lambda: path.fs.info(path.path), str(path))["type"] == "file"
    except (FileNotFoundError, PermissionError):  # S3 does not say that a file is absent to one who may not list
        return False


def remote_info(url: str) -> dict[str, Any]:
    """What the store says of a file: its size, and perhaps a checksum."""
    if url in listed_files and checksum_in(listed_files[url]):
        return listed_files[url]
    with reading(url) as path:
        return patiently(lambda: path.fs.info(path.path), url)


def checksum_in(info: dict[str, Any]) -> str | None:
    """The checksum that the store itself reports for a file, which saves a download."""
    for key in ("md5Hash", "crc32c", "ETag", "blob_id"):
        if info.get(key):
            return f"{info['size']}:{info[key]}"
    return None


def locate_folder(name: str | Path) -> Folder:
    """A path on a disk or in a bucket, from what the user typed."""
    name = str(name).removeprefix("file://")
    if not is_remote(name):
        return Path(name).expanduser().absolute()
    try:
        return remote_path(name.rstrip("/"), use_listings_cache=False)  # other ranks write here too
    except ValueError as error:
        raise InputError(f"{name} cannot be reached ({error}). Check the address.") from error


def exists(path: Folder) -> bool:
    """`UPath.exists` can take a failed connection for a no, and a run would then start again from nothing."""
    if isinstance(path, Path):
        return path.exists()
    try:
        with store_errors(path):
            path.stat()
    except FileNotFoundError:
        return False
    return True


def names_in(folder: Folder) -> list[str]:
    """Sorted. Empty if the folder does not exist."""
    try:
        if isinstance(folder, Path):
            return sorted(os.listdir(folder))
        with store_errors(folder):
            paths = folder.fs.ls(folder.path, detail=False)  # `iterdir` can take a failed connection for no folder
    except FileNotFoundError:
        return []
    return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)


def get_json(file: Folder) -> dict[str, Any]:
    with store_errors(file):
        return read_json(cast(Path, file))  # it only calls `read_bytes`


def put_json(file: Folder, value: object) -> None:
    """Whole or not at all."""
    if isinstance(file, Path):
        write_json(file, value)
        return
    with store_errors(file):
        file.write_bytes(json.dumps(value, indent=2).encode())


def upload(file: Path, target: "UPath") -> None:
    with store_errors(target):
        target.fs.put_file(str(file), target.path)


def download(file: "UPath", target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with store_errors(file):
        file.fs.get_file(file.path, str(target))


def rename(folder: Folder, name: str) -> None:
    """Not atomic in a bucket, which copies and then deletes."""
    if isinstance(folder, Path):
        folder.rename(folder.with_name(name))
        return
    with store_errors(folder):
        folder.fs.mv(folder.path, folder.with_name(name).path, recursive=True)


def delete(path: Folder) -> None:
    """A file or a whole folder, if it exists."""
    if isinstance(path, Path):
        remove(path)
        return
    with suppress(FileNotFoundError), store_errors(path):
        path.fs.rm(path.path, recursive=True)
