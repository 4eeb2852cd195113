"""Hashes of local files. That of a large file is remembered until the file is next written to."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from treadle.storage.files import cache_folder, write_text

REMEMBER_ABOVE = 1 << 20
"""Bytes. Less than this is hashed in about the time that looking it up would take."""
SETTLED_SECONDS = 2.0
"""Some file systems keep times this coarsely, so a file that is younger could change again and keep its times."""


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
    """The SHA-256 that `compute` works out from these files. `kind` tells the ways of working one out apart."""
    statuses = [file.stat() for file in files]
    if sum(status.st_size for status in statuses) <= REMEMBER_ABOVE:
        return compute()
    if any(abs(time.time() - status.st_ctime) < SETTLED_SECONDS for status in statuses):
        return compute()

    # A program can put the modification time back, but not the change time.
    stamps = [(each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
    memo = cache_folder() / "digests" / digest(kind, stamps)[:32]
    try:
        memo.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{memo}.lock"):  # of several ranks, one reads the files
            known = memo.read_text(errors="replace") if memo.exists() else ""
            if not re.fullmatch("[0-9a-f]{64}", known):
                known = compute()
                write_text(memo, known)
            return known
    except OSError:  # a cache that cannot be written to only costs time
        return compute()
