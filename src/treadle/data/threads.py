"""Reading in threads, where one request after another would leave the run waiting."""

import atexit
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

from treadle.errors import InputError, notice

T = TypeVar("T")

REQUEST_THREADS = 32
MOST_HASHING_THREADS = 8
MOST_PENDING = 2**13
PROGRESS_SECONDS = 30

_pending: dict[Hashable, AsyncResult] = {}
_pending_lock = threading.Lock()


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # which knows what Slurm or taskset allows
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _pool(threads: int, process: int) -> ThreadPool:
    """Unlike an executor's, these threads do not keep a process from ending. A forked process needs its own."""
    pool = ThreadPool(threads)
    atexit.register(pool.terminate)
    return pool


def start_reading(key: Hashable, read: Callable[[], object]) -> None:
    """Returns at once. `finish_reading` gives the result."""
    with _pending_lock:
        if key in _pending:
            return
        if len(_pending) >= MOST_PENDING:
            del _pending[next(iter(_pending))]
        _pending[key] = _pool(REQUEST_THREADS, os.getpid()).apply_async(read)


def finish_reading(key: Hashable, read: Callable[[], T]) -> T:
    """The result of the read that was started under `key`. If there is none, or it failed, this reads now."""
    with _pending_lock:
        pending = _pending.pop(key, None)
    if pending is not None:
        with suppress(InputError):  # the store may have come back since
            return pending.get()
    return read()


def open_all(open_one: Callable[[str], T], files: Sequence[str], remote: bool) -> list[T]:
    """Opens several files at a time, as a new one has to be hashed, or requested from its bucket."""
    if len(files) < 2:
        return [open_one(file) for file in files]
    threads = REQUEST_THREADS if remote else min(MOST_HASHING_THREADS, usable_cores())
    opened = []
    told = time.monotonic()
    with ThreadPool(threads) as pool:
        for result in pool.imap(open_one, files):
            opened.append(result)
            if time.monotonic() - told > PROGRESS_SECONDS:
                notice(f"Checked {len(opened):,} of {len(files):,} token files. This is done once.", "progress")
                told = time.monotonic()
    return opened
