"""Whether a process is training in a run folder. It holds the folder's lock, which goes with it however it ends."""

from pathlib import Path

from filelock import FileLock, Timeout

LOCK = ".lock"
LOCK_SECONDS = 0.5
"""How long a start waits for the lock, which `treadle status` takes for a moment."""


def running_or_dead(run: Path) -> str:
    """The status of a run that has written no summary. It is unknown to those who may not write in the folder."""
    if not (run / LOCK).exists():
        return "dead"
    try:
        with FileLock(run / LOCK, timeout=0.1):  # another `treadle status` may have it
            return "dead"
    except Timeout:
        return "running"
    except OSError:
        return "unknown"
