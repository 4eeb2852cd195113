"""log.txt: all that a run printed, over all its starts. Each message begins with its time, and its further lines are
indented.
"""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import TreadleError, fit_to_show, notice_listeners
from treadle.run.record import RECORD

LOG = "log.txt"
_INDENT = "    "
_BEGINNING = re.compile(r"(\d{4}-\d\d-\d\dT[\d:+-]+) (notice|progress|result|error): (.*)")


class Entry(NamedTuple):
    time: str
    kind: str
    """notice, progress, result or error."""
    text: str


class _Recorder:
    """Reading the data comes before the folder is the run's, so what is said until then waits here."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.waiting: list[Entry] = []
        self.stderr = sys.stderr

    def add(self, kind: str, text: str) -> None:
        # Work that redirects stderr wants its notices unseen. rich's progress bar redirects it only to show them.
        is_silenced = sys.stderr is not self.stderr and not hasattr(sys.stderr, "rich_proxied_file")
        if is_silenced:
            return
        self.waiting.append(_entry(kind, text))
        if self.folder is not None:
            _append(self.folder, self.waiting)
            self.waiting = []


_recorders: list[_Recorder] = []


@contextmanager
def recording() -> Iterator[None]:
    """Around all of one start of a run. Nothing is written until `write_to`."""
    if _recorders:  # the command's, which goes on after `treadle.train` has returned
        yield
        return
    recorder = _Recorder()
    show_warning = warnings.showwarning

    def show_and_record(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        show_warning(message, category, *place, **more)
        recorder.add("notice", f"{category.__name__}: {message}")

    _recorders.append(recorder)
    notice_listeners.append(recorder.add)
    warnings.showwarning = show_and_record
    try:
        yield
    except TreadleError as error:
        recorder.add("error", str(error))
        raise
    except Exception:
        recorder.add("error", traceback.format_exc().rstrip())
        raise
    finally:
        warnings.showwarning = show_warning
        notice_listeners.remove(recorder.add)
        _recorders.remove(recorder)


def write_to(folder: Path, with_earlier: bool = True) -> None:
    """Write the log in this folder from now on.

    The launcher of --ranks leaves out what it has said so far, as its first rank records the same.
    """
    if _recorders:
        recorder = _recorders[-1]
        if with_earlier:
            _append(folder, recorder.waiting)
        recorder.waiting = []
        recorder.folder = folder


def add(kind: str, text: str) -> None:
    """What is printed otherwise than as a notice: the result, or a line that a terminal shows as a bar."""
    if _recorders:
        _recorders[-1].add(kind, text)


def _entry(kind: str, text: str) -> Entry:
    return Entry(datetime.now().astimezone().isoformat(timespec="seconds"), kind, fit_to_show(text))


def _append(folder: Path, entries: list[Entry]) -> None:
    if os.environ.get("RANK", "0") != "0" or not (folder / RECORD).exists():
        return
    # A log that cannot be written must not cost a run its work. A full disk is reported by the next save.
    with suppress(OSError), (folder / LOG).open("a", encoding="utf-8") as file:
        for entry in entries:
            text = entry.text.replace("\n", "\n" + _INDENT)
            file.write(f"{entry.time} {entry.kind}: {text}\n")


def read_log(folder: Path) -> Iterator[Entry]:
    if not (folder / LOG).exists():
        return
    entry = None
    with (folder / LOG).open(encoding="utf-8", errors="replace", newline="\n") as file:
        for line in file:
            line = line.rstrip("\r\n")
            beginning = _BEGINNING.fullmatch(line)
            if beginning is not None:
                if entry is not None:
                    yield entry
                entry = Entry(*beginning.groups())
            elif entry is not None and line.startswith(_INDENT):
                entry = entry._replace(text=f"{entry.text}\n{line.removeprefix(_INDENT)}")
    if entry is not None:
        yield entry
