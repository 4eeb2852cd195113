"""Signals become requests that all ranks act on together, after the step in hand."""

import signal
import threading
from types import TracebackType
from typing import Any, Self

from treadle import collectives
from treadle.errors import notice


class SignalFlags:
    """Ctrl-C and SIGTERM ask to save and stop, SIGUSR1 to save. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.stop = self.save = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
            return self
        for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
            number = getattr(signal, name, None)  # Windows has no SIGUSR1
            if number is not None:
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self.stop and collectives.ranks() == 1:
            raise KeyboardInterrupt
        self.save = True
        if number in (signal.SIGINT, signal.SIGTERM):
            self.stop = True

    def agreed(self, save: bool) -> tuple[bool, bool]:
        """Whether any rank wants to stop, and to save. Ranks get signals, and read clocks, at different moments."""
        asked, self.save = self.save, False
        wishes = collectives.add_up({"stop": self.stop, "save": asked or save})
        if wishes["stop"]:
            notice("Saving, then stopping. The same command goes on from here.")
        return bool(wishes["stop"]), bool(wishes["save"])
