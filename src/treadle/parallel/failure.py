"""How a rank fails: at once, so that no other rank waits for it, and so that the first error is the one shown."""

import os
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from treadle.errors import RunFailed, TreadleError
from treadle.storage.files import read_json, write_json

REPORTS = "TREADLE_FAILURES"
"""Names the folder in which the launcher of --ranks looks for errors."""
PATIENCE_SECONDS = 3


def fail(error: Exception) -> NoReturn:
    """A normal exit would wait for the other ranks, which wait for this one."""
    rank, status = int(os.environ["RANK"]), getattr(error, "exit_status", 1)
    foreseen = isinstance(error, TreadleError | OSError)
    text = str(error) if foreseen else f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if REPORTS in os.environ:
        report = {"text": text, "status": status, "lasting": isinstance(error, TreadleError)}
        write_json(Path(os.environ[REPORTS]) / f"{time.time_ns()}-{rank}.json", report)
    if foreseen and rank:  # most likely rank 0 has the same error: let it tidy up, and be the one to say so
        time.sleep(PATIENCE_SECONDS)
    if REPORTS not in os.environ:
        print(f"treadle: {text}", file=sys.stderr)
    sys.stderr.flush()
    os._exit(status)


def first_failure(folder: Path) -> tuple[TreadleError, bool] | None:
    """The earliest error that a rank reported, and whether it would come again after a restart."""
    for file in sorted(folder.glob("[0-9]*.json"))[:1]:
        report = read_json(file)
        error = RunFailed(report["text"])
        error.exit_status = report["status"]
        return error, report["lasting"]
    return None
