"""A local stand-in for a checkpoint's tensor files in a bucket.

safetensors maps a file into memory, so neither it nor PyTorch's reader can open a URL. Downloading all the files would
give every rank the whole checkpoint. So each file starts as its header followed by a hole, which is enough for both
libraries to list its tensors, and is downloaded when its values are needed.
"""

import os
import secrets
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from treadle.storage.cache_use import mark_in_use
from treadle.storage.files import cache_path
from treadle.storage.remote import download, names_in, store_errors

if TYPE_CHECKING:
    from upath import UPath


class Header(NamedTuple):
    file_name: str
    file_size: int
    content: bytes


def fetch_headers(checkpoint: "UPath") -> list[Header]:
    files = [checkpoint / name for name in names_in(checkpoint) if name.endswith(".safetensors")]
    with ThreadPoolExecutor(16) as pool:  # a bucket is slow to answer each request
        return list(pool.map(_fetch_header, files))


def _fetch_header(file: "UPath") -> Header:
    with store_errors(file), file.open("rb", cache_type="none") as stream:
        length = stream.read(8)  # the file begins with its header's length
        content = length + stream.read(int.from_bytes(length, "little"))
        return Header(file.name, stream.seek(0, os.SEEK_END), content)


class Mirror:
    """Its folder lies in the cache, and is deleted with this object."""

    def __init__(self, checkpoint: "UPath", headers: list[Header]) -> None:
        self.checkpoint = checkpoint
        self.folder = cache_path("mirrors", secrets.token_hex(16))
        mark_in_use(self.folder)
        self.folder.mkdir(mode=0o700, parents=True)
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._filled: set[Path] = set()
        for header in headers:
            file = self.folder / header.file_name
            file.write_bytes(header.content)
            os.truncate(file, header.file_size)

    def fill(self, file: Path) -> None:
        """Download one of the folder's files. Until then its tensors read as zeros."""
        if file not in self._filled:
            download(self.checkpoint / file.name, file)
            self._filled.add(file)

    def drop(self, file: Path) -> None:
        """Give back the space of a file that has been read."""
        file.unlink()
        self._filled.remove(file)
