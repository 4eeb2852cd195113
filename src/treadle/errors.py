"""Errors that are the user's to fix, and notices for them. The command line prints these without a traceback."""

import difflib
import importlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType


class TreadleError(Exception):
    """Its message is all that the user needs: the cause, the place and the fix."""

    exit_status = 1


class InputError(TreadleError):
    """A file, folder or model cannot be used."""

    exit_status = 2


class SettingsError(InputError):
    """A setting is unknown, out of range or at odds with another."""


class RunFailed(TreadleError):
    """Training started and could not go on. The last sound checkpoint is kept."""


def notice(message: str) -> None:
    """Tell the user something, once however many ranks there are."""
    first_rank = os.environ.get("RANK", "0") == "0"
    said_by_launcher = "TREADLE_HEARD" in os.environ
    if first_rank and not said_by_launcher:
        print(message, file=sys.stderr, flush=True)


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest valid choice."""
    nearest = difflib.get_close_matches(wrong, list(choices), n=1, cutoff=0.0)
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
