"""A place in a bucket, with as much of a Path's manner as checkpoints need."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.data.read.sources import EXTRAS, is_remote
from treadle.errors import import_extra
from treadle.storage.files import write_json


@dataclass(frozen=True)
class Url:
    address: str

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.address}/{name}")

    @contextmanager
    def store(self) -> Iterator[tuple[Any, str]]:
        """The file system and the path there. Each store has errors of its own, which become OSError."""
        import fsspec

        if (protocol := self.address.partition("://")[0]) in EXTRAS:
            import_extra(*EXTRAS[protocol], f"Reaching {self}")
        try:
            yield fsspec.core.url_to_fs(self.address, use_listings_cache=False)  # other ranks write here too
        except FileNotFoundError:
            raise
        except Exception as error:
            raise OSError(f"{type(error).__name__}: {error}") from error

    def exists(self) -> bool:
        with suppress(FileNotFoundError), self.store() as (store, path):
            return bool(store.info(path))  # the store's own `exists` takes any failure for a no
        return False

    @contextmanager
    def open(self, mode: str) -> Iterator[Any]:
        with self.store() as (store, path), store.open(path, mode, cache_type="none") as file:
            yield file

    def read_bytes(self) -> bytes:
        with self.store() as (store, path):
            return store.cat_file(path)

    def upload(self, file: Path) -> None:
        with self.store() as (store, path):
            store.put_file(str(file), path)

    def rename(self, target: Any) -> None:
        """Not atomic: it copies, then deletes."""
        with self.store() as (store, path), target.store() as (_, other):
            store.mv(path, other, recursive=True)

    def remove(self) -> None:
        with suppress(FileNotFoundError), self.store() as (store, path):
            store.rm(path, recursive=True)


Folder = Path | Url


def is_bucket(name: str | Path) -> bool:
    return is_remote(str(name)) and not str(name).startswith("http")


def locate_folder(name: str | Path) -> Folder:
    name = str(name).removeprefix("file://")
    return Url(name.rstrip("/")) if is_remote(name) else Path(name).expanduser().absolute()


def names_in(folder: Folder) -> list[str]:
    """None, if the folder does not exist."""
    with suppress(FileNotFoundError):
        if isinstance(folder, Path):
            return sorted(os.listdir(folder))
        with folder.store() as (store, path):
            return sorted(name.rstrip("/").rpartition("/")[2] for name in store.ls(path, detail=False))
    return []


def put_json(file: Folder, value: object) -> None:
    """Whole or not at all."""
    if isinstance(file, Path):
        return write_json(file, value)
    with file.store() as (store, path):
        store.pipe_file(path, json.dumps(value, indent=2).encode())
