"""Which entries of the cache running processes use, so that clearing it leaves those.

A process keeps a list of its entries in the cache, and holds a lock on the list for as long as it lives.
"""

import atexit
import functools
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from treadle.storage.files import cache_folder

LISTS = ".treadle-in-use"


def mark_in_use(entry: Path) -> None:
    """Call it before looking at an entry, KIND/NAME in the cache. The entry then stays until this process ends."""
    with suppress(OSError):  # a cache that this user cannot write to can still be read
        _mark(cache_folder().absolute(), f"{entry.parent.name}/{entry.name}", os.getpid())


@contextmanager
def entries_in_use(cache: Path) -> Iterator[set[str]]:
    """Each as KIND/NAME. No further entry is marked until the block ends."""
    with _guard(cache):
        entries = set()
        for lock in (cache / LISTS).glob("process-*.lock"):
            try:
                with FileLock(lock, timeout=0):
                    _remove_list(lock)  # its process was killed
            except (Timeout, PermissionError):
                with suppress(FileNotFoundError):
                    entries.update(lock.with_suffix(".txt").read_text().splitlines())
        yield entries


@functools.cache
def _mark(cache: Path, name: str, process: int) -> None:
    with _guard(cache), Path(_own_lock(cache, process).lock_file).with_suffix(".txt").open("a") as file:
        file.write(f"{name}\n")


def _guard(cache: Path) -> FileLock:
    (cache / LISTS).mkdir(parents=True, exist_ok=True)
    return FileLock(cache / LISTS / "lists.lock")


@functools.cache
def _own_lock(cache: Path, process: int) -> FileLock:
    """Machines may share a cache, so the number of the process does not make a name of its own."""
    path = cache / LISTS / f"process-{process}-{secrets.token_hex(8)}.lock"
    lock = FileLock(path, thread_local=False)
    lock.acquire()
    atexit.register(_remove_list, path)
    return lock


def _remove_list(lock: Path) -> None:
    with suppress(OSError):  # Windows removes a lock on release
        lock.with_suffix(".txt").unlink(missing_ok=True)
        lock.unlink()
