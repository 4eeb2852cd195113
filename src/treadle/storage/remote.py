"""Buckets and other URLs, through universal_pathlib. The functions that take a `Folder` also work on a disk."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from treadle.errors import InputError, TreadleError, import_extra
from treadle.storage.files import read_json, remove, write_json

if TYPE_CHECKING:
    from upath import UPath

Folder: TypeAlias = "Path | UPath"
"""A folder or file: a `Path` on a disk, a `UPath` in a bucket."""

_URL = re.compile(r"[a-z][a-z0-9+]*://")
_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
"""For a protocol, the module that speaks it and the extra that installs that."""


def is_remote(name: str) -> bool:
    return bool(_URL.match(name))


def is_bucket(name: str | Path) -> bool:
    return is_remote(str(name)) and not str(name).startswith("http")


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


def locate_folder(name: str | Path) -> Folder:
    name = str(name).removeprefix("file://")
    if not is_remote(name):
        return Path(name).expanduser().absolute()
    try:
        return remote_path(name.rstrip("/"), use_listings_cache=False)  # other ranks write here too
    except ValueError as error:
        raise InputError(f"{name} cannot be reached ({error}). Check the address.") from error


Url = locate_folder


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
