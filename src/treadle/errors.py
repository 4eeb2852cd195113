"""Errors that are the user's to fix, and notices for them. The command line prints these without a traceback."""

import difflib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TextIO

from treadle.redaction import blank_exception, without_secrets
from treadle.terminal import escaped

SIGPIPE = 13
"""Windows has no such signal, and the exit status is the same there."""

_stderr_closed = threading.Event()
notice_listeners: list[Callable[[str, str], None]] = []
"""Each is given the kind and the text of every notice."""


class TreadleError(Exception):
    """Its message is all that the user needs: the cause, the place and the fix."""

    exit_status = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # A traceback also prints the error that is being handled, in which a library may have quoted a signed URL.
        blank_exception(sys.exception())

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class InputError(TreadleError):
    """A file, folder or model cannot be used."""

    exit_status = 2


class SettingsError(InputError):
    """A setting is unknown, out of range or at odds with another."""


class RunFailed(TreadleError):
    """Training started and could not go on. The last sound checkpoint is kept."""


class Interrupted(SystemExit):
    """A signal has stopped the work, after a save. Left uncaught, it ends the program with 128 plus the signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)


def exit_status(error: BaseException | None) -> int:
    """With which the command line ends after this error."""
    if error is None:
        return 0
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    return getattr(error, "exit_status", 1)


def notice(message: str, kind: str = "notice") -> None:
    """Tell the user something, once however many ranks there are. `treadle status` leaves out the kind "progress"."""
    for listener in notice_listeners:
        listener(kind, message)
    first_rank = os.environ.get("RANK", "0") == "0"
    said_by_launcher = "TREADLE_HEARD" in os.environ
    if not first_rank or said_by_launcher:
        return
    try:
        print(fit_to_show(message), file=sys.stderr, flush=True)  # noqa: T201
    except OSError as error:  # the reader or the terminal has gone, which must not cost a run its work
        mute(sys.__stderr__)
        if isinstance(error, BrokenPipeError):
            _stderr_closed.set()


def fit_to_show(message: str) -> str:
    """For stderr or a log. Either may reach a terminal later, so it makes no difference where it goes now."""
    return escaped(without_secrets(message))


def stderr_was_closed() -> bool:
    return _stderr_closed.is_set()


def mute(stream: TextIO | None) -> None:
    """From now on, discard what is written to a stream that has failed. Python flushes it once more on exit."""
    if stream is not None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def suggestion(wrong: str, choices: Iterable[str], least_similarity: float = 0.0) -> str:
    """A sentence that names the nearest valid choice, or nothing if none is similar enough (from 0 to 1)."""
    nearest = difflib.get_close_matches(wrong, list(choices), n=1, cutoff=least_similarity)
    return f"Did you mean {nearest[0]!r}?" if nearest else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'Run: pip install {package} (or, in treadle\'s folder: pip install ".[{extra}]")'
        ) from error
