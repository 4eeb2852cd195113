"""Reading parts of files, on a disk or in a bucket. Only a few files are open at a time, however many there are.

Nothing is mapped. Mapped pages count as the process's memory, and a mapped file that is cut off kills the process.
"""

import functools
import hashlib
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.storage.files import cache_path
from treadle.storage.fingerprints import as_number, digest, file_digest, remembered_under
from treadle.storage.remote import checksum_in, patiently, reading, remote_info

MOST_OPEN_FILES = 64
HEAD_BYTES = 2048
CACHED_RANGES = 2**14
LONGEST_CACHED_RANGE = 2**16
"""Bytes. So the cache of ranges never holds more than 1 GiB."""

_last_read = threading.local()
"""Each thread's latest range from a bucket."""


class RangeFile:
    """A file that any thread may read parts of. A read fails if the file has changed since it was opened."""

    name: str
    size: int

    def read(self, start: int, stop: int) -> bytes:
        raise NotImplementedError

    def head(self) -> bytes:
        return self.read(0, min(HEAD_BYTES, self.size))

    def _changed(self) -> InputError:
        return InputError(
            f"{self.name} was changed or cut off while it was in use. "
            "Restore it, unless it lies in the cache, and give the same command again."
        )


class LocalFile(RangeFile):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path.absolute()
        try:
            status = self.path.stat()
            self.sha256 = file_digest(self.path)
            self.size = status.st_size
            self._stamp = _stamp(status)
            _handle(self, os.getpid())  # while it stays open, it does not matter if the file is moved or deleted
        except OSError as error:
            raise self._unreadable(error) from error

    def read(self, start: int, stop: int) -> bytes:
        try:
            handle = _handle(self, os.getpid())
            with handle.lock:
                handle.file.seek(start)
                data = handle.file.read(stop - start)
            self.check_unchanged(os.fstat(handle.file.fileno()))
        except OSError as error:
            raise self._unreadable(error) from error
        if len(data) != stop - start:
            raise self._changed()
        return data

    def check_unchanged(self, status: os.stat_result) -> None:
        if _stamp(status) == self._stamp:
            return
        # People touch their files to keep a cluster's cleaner away, and that should not end a run.
        if status.st_size != self.size or file_digest(self.path) != self.sha256:
            raise self._changed()
        self._stamp = _stamp(status)

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"{self.name}: cannot be read ({error.strerror}). Check the path and its permissions.")


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Handle:
    """It is closed once `_handle` has dropped it and no thread is reading from it."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close)


@functools.lru_cache(MOST_OPEN_FILES)
def _handle(file: LocalFile, process: int) -> _Handle:
    """A forked process must not share its parent's place in the file."""
    return _Handle(file.path)


class BucketFile(RangeFile):
    """Each read is one request for just those bytes."""

    def __init__(self, url: str) -> None:
        info = remote_info(url)
        self.name = url
        self.size = info["size"]
        self.checksum = checksum_in(info)
        self._opened: Any = None

    def head(self) -> bytes:
        """It is kept for good, as every start looks at the head of every file."""
        key = digest("head", self.name, self.checksum, HEAD_BYTES)
        return bytes.fromhex(remembered_under(key, lambda: self._request(0, min(HEAD_BYTES, self.size)).hex()))

    def read(self, start: int, stop: int) -> bytes:
        # A row is looked at several times, first with its surroundings.
        file, first, data = getattr(_last_read, "range", (None, 0, b""))
        if file is self and first <= start and stop <= first + len(data):
            return data[start - first : stop - first]
        if stop - start > LONGEST_CACHED_RANGE:
            data = self._request(start, stop)
        else:
            data = self._through_cache(start, stop)
        _last_read.range = (self, start, data)
        return data

    def _through_cache(self, start: int, stop: int) -> bytes:
        """A range has one slot, and replaces what was there. So the cache needs no index, no cleaner and no lock."""
        key = f"{self.name} {self.checksum} {start} {stop}".encode()
        slot = cache_path("ranges", f"{as_number(key) % CACHED_RANGES:032x}")
        with suppress(OSError):
            stored = slot.read_bytes()
            if stored == _with_checksum(key, stored[: stop - start]):
                return stored[: stop - start]
        data = self._request(start, stop)
        with suppress(OSError):  # a cache that cannot be written to only costs time
            slot.parent.mkdir(parents=True, exist_ok=True)
            slot.write_bytes(_with_checksum(key, data))
        return data

    def _request(self, start: int, stop: int) -> bytes:
        if not self.size:
            return b""
        with reading(self.name) as path:
            data = patiently(functools.partial(self._request_once, path, start, stop), self.name, _is_transient)
        if len(data) != stop - start:
            raise self._changed()
        return data

    def _request_once(self, path: Any, start: int, stop: int) -> bytes:
        if self._opened is None:
            opened = path.fs.open(path.path, "rb", cache_type="none")
            if checksum_in(opened.details) != self.checksum:
                raise self._changed()
            self._opened = opened  # from now on S3 itself refuses a request if the object has changed
        try:
            return self._opened.cache.fetcher(start, stop)  # unlike seek and read, this is safe in several threads
        except OSError as error:
            if type(error).__name__ == "FileExpired":  # s3fs's, which is an extra
                raise self._changed() from error
            raise


def _is_transient(error: Exception) -> bool:
    """The store has answered before, so a timeout or a lost connection is worth waiting out too."""
    return not isinstance(error, FileNotFoundError | PermissionError | InputError)


def _with_checksum(key: bytes, data: bytes) -> bytes:
    """The checksum tells a range from any other and from one that is damaged or half written."""
    return data + hashlib.sha256(key + data).digest()
