"""Hashes of local files, and other small facts about files, remembered until the file is next written to."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from treadle.storage.files import cache_path

REMEMBER_ABOVE = 1 << 15
"""Bytes. Less than this is hashed in about the time that looking it up would take."""
SETTLED_SECONDS = 2.0
"""Some file systems keep times this coarsely, so a file that is younger could change again and keep its times."""

_known: dict[tuple, str] = {}
"""A start asks about each file several times."""


def digest(*parts: object) -> str:
    """A hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def as_number(content: bytes) -> int:
    """A hash that fits in a signed 64-bit column."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def file_digest(path: Path) -> str:
    """The SHA-256 of a file."""

    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return remembered("sha256", [path], compute)


def remembered(kind: str, files: Sequence[Path], compute: Callable[[], str]) -> str:
    """The result of `compute`, cached until one of the files changes. `kind` names the computation."""
    statuses = [file.stat() for file in files]
    if sum(status.st_size for status in statuses) <= REMEMBER_ABOVE:
        return compute()
    if any(abs(time.time() - status.st_ctime) < SETTLED_SECONDS for status in statuses):
        return compute()

    # A program can put the modification time back, but not the change time.
    stamps = tuple((each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses)
    # The path stands in for the device's number, which a shared file system has anew on each machine.
    key = (kind, tuple(os.path.abspath(file) for file in files), stamps)
    if key not in _known:
        _known[key] = remembered_under(digest(*key), compute)
    return _known[key]


def remembered_under(key: str, compute: Callable[[], str]) -> str:
    """The short result of `compute`, cached under `key`. Of several ranks one computes it, and the others wait."""
    memo = cache_path("digests", key[:32])
    known = _read_memo(memo, key)
    if known is not None:
        return known
    with suppress(OSError):  # a cache that cannot be written to only costs time
        memo.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{memo}.lock"):
            known = _read_memo(memo, key)
            if known is None:
                known = compute()
                memo.write_bytes(f"{digest(key, known)} {known}".encode())
    return compute() if known is None else known


def _read_memo(memo: Path, key: str) -> str | None:
    """It begins with a checksum, so one that is half written or damaged counts as absent."""
    try:
        checksum, _, known = memo.read_bytes().decode(errors="replace").partition(" ")
    except OSError:
        return None
    return known if checksum == digest(key, known) else None
