"""Telling the user how far a pass over records has come, and which of them could not be used."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from treadle.errors import notice
from treadle.terminal import escaped

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 20


def with_progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """A bar on a terminal. Elsewhere, a line now and then."""
    if sys.stderr.isatty():
        from rich import console, progress

        label = progress.TextColumn("{task.description}", markup=False)
        columns = (progress.BarColumn(), progress.MofNCompleteColumn(), label, progress.TimeRemainingColumn())
        # rich prints what it catches of stdout to its own console, which is right only if both are the terminal.
        terminal = console.Console(stderr=True, soft_wrap=True)
        with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task(escaped(what), total=total)
            for item in items:
                yield item
                bar.advance(task)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            notice(f"{done:,} {what}" if total is None else f"{done:,} of {total:,} {what}")


class Failures:
    """Counts the records that gave no result, and keeps the first reason."""

    def __init__(self) -> None:
        self.records = 0
        self.count = 0
        self.first = ""

    def note(self, place: str, reason: str | None) -> None:
        """Once for each record. `reason` is None if all went well."""
        self.records += 1
        if reason is not None:
            self.count += 1
            self.first = self.first or f"{place}: {reason.rstrip('.')}."

    def described(self, outcome: str) -> str:
        return f"{self.count:,} of {self.records:,} records {outcome}. The first: {self.first}"

    def report(self, outcome: str) -> None:
        if self.count:
            notice(self.described(outcome))
