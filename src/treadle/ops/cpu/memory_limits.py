"""The memory that the system lets this process have, which may be far less than the machine's."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def host_memory(local_ranks: int = 1) -> int:
    """Bytes for each of so many ranks. They share the machine and the control group, and each has its own ulimit."""
    shared = min([psutil.virtual_memory().total, *_cgroup_limits()])
    return min([shared // local_ranks, *_process_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Of a container, a Slurm job or a systemd unit. The limit of every group above this process's holds too."""
    if not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            top, file = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            top, file = CGROUPS / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            try:
                yield int((top / folder / file).read_text())
            except (OSError, ValueError):  # a container sees only some groups, and one without a limit says "max"
                continue


def _process_limits() -> Iterator[int]:
    """ulimit -v and -d."""
    if sys.platform != "linux":
        return
    for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA):
        limit, _ = psutil.Process().rlimit(kind)
        if limit != psutil.RLIM_INFINITY:
            yield limit
