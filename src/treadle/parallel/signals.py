"""Signals become requests that all ranks act on together, after the step in hand."""

import signal
import threading
from types import TracebackType
from typing import Any, Self

from treadle import collectives
from treadle.errors import SIGPIPE, notice, stderr_was_closed


def stop_signals() -> list[signal.Signals]:
    """Those that ask to save and stop. A hang-up is left out where it is ignored, as under nohup."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


def save_signals() -> list[signal.Signals]:
    """Those that ask to save and go on. Windows has none."""
    return [signal.SIGUSR1] if hasattr(signal, "SIGUSR1") else []


class SignalFlags:
    """Ctrl-C, SIGTERM, a hang-up and a closed stderr ask to save and stop. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.stopped_by: int | None = None
        """The signal for which all ranks have agreed to stop."""
        self._stop = 0
        self._save = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
            return self
        for number in stop_signals():
            self._previous[number] = signal.signal(number, self._ask_to_stop)
        for number in save_signals():
            self._previous[number] = signal.signal(number, self._ask_to_save)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _ask_to_stop(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._stop and collectives.ranks() == 1:
            raise KeyboardInterrupt
        self._stop = self._stop or number

    def _ask_to_save(self, number: int, _: object) -> None:
        self._save = True

    def agree(self, save: bool = False) -> bool:
        """Set `stopped_by`, and return whether any rank wants to save.

        Ranks get signals, and read clocks, at different moments.
        """
        asked, self._save = self._save, False
        stop = self._stop
        if not stop and stderr_was_closed():
            stop = SIGPIPE
        wishes = collectives.add_up({"stop": stop, "save": asked or save})
        if wishes["stop"] and self.stopped_by is None:
            self.stopped_by = max(collectives.gather(stop))
            notice("Saving, then stopping. The same command goes on from here.")
        return bool(wishes["save"])
