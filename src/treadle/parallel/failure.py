"""How a rank ends. It fails at once, so that no other rank waits for it, and so that the first error is shown."""

import atexit
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from treadle.errors import RunFailed, TreadleError, exit_status, fit_to_show
from treadle.storage.files import read_json, write_json

REPORTS = "TREADLE_FAILURES"
"""Names the folder in which the launcher of --ranks looks for errors."""
PATIENCE_SECONDS = 3


class Failure(NamedTuple):
    error: TreadleError
    lasting: bool
    """It would come again after a restart."""


def is_worker() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def fail(error: Exception) -> NoReturn:
    """Report the error and end this rank. A normal exit would wait for the other ranks, which wait for this one."""
    rank = int(os.environ["RANK"])
    status = getattr(error, "exit_status", 1)
    foreseen = isinstance(error, TreadleError | OSError)
    if foreseen:
        text = str(error)
    else:
        text = f"Rank {rank} failed:\n" + "".join(traceback.format_exception(error)).rstrip()
    text = fit_to_show(text)
    if REPORTS in os.environ:
        report = {"text": text, "status": status, "lasting": isinstance(error, TreadleError)}
        write_json(Path(os.environ[REPORTS]) / f"{time.time_ns()}-{rank}.json", report)
    if foreseen and rank:  # most likely rank 0 has the same error: let it tidy up, and be the one to say so
        time.sleep(PATIENCE_SECONDS)
    if REPORTS not in os.environ:
        sys.stderr.write(f"treadle: {text}\n")
    sys.stderr.flush()
    os._exit(status)


@contextmanager
def skipping_teardown() -> Iterator[None]:
    """Around a rank's whole command. The process ends after its exit handlers, before Python tears itself down.

    gloo's threads outlive their group. One that frees its last tensor during the teardown aborts the process.
    """
    status = 0

    @atexit.register  # before all others, so that it runs after them
    def end() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # the command has dealt with a closed pipe
                stream.flush()
        os._exit(status)

    try:
        yield
    except BaseException as error:
        status = exit_status(error)
        raise


def first_failure(folder: Path) -> Failure | None:
    """The earliest error that a rank reported."""
    earliest = min(folder.glob("[0-9]*.json"), default=None)
    if earliest is None:
        return None
    report = read_json(earliest)
    error = RunFailed(report["text"])
    error.exit_status = report["status"]
    return Failure(error, report["lasting"])


def find_cause(exit_codes: dict[int, int], folder: Path) -> Failure:
    """Why the ranks failed. One that was killed comes first, as the others only report that they lost it."""
    killed = {rank: -code for rank, code in exit_codes.items() if code < 0}
    # The launcher ends the survivors with SIGTERM, and a backend aborts when it loses a peer.
    from_outside = [rank for rank, number in killed.items() if number not in (signal.SIGTERM, signal.SIGABRT)]
    reported = first_failure(folder)
    if reported is not None and (reported.lasting or not from_outside):
        return reported
    rank = min(from_outside or exit_codes)
    if rank not in killed:
        return Failure(RunFailed(f"Rank {rank} ended with status {exit_codes[rank]}."), lasting=False)
    hint = " The system does that when memory runs out." if killed[rank] == signal.SIGKILL else ""
    return Failure(RunFailed(f"Rank {rank} was killed by {signal.Signals(killed[rank]).name}.{hint}"), lasting=False)
