"""A recipe of the user's own: a Python file that has been run."""

import hashlib
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import InputError, Interrupted, TreadleError
from treadle.settings.run import Settings

RECIPE_FILE = "recipe_file"
"""The key that names the file in config.toml, in record.json and among the fingerprints."""
PYTHON_JOB = "python_job"
"""The key that marks a run whose job a Python program put together, and names that program."""
TRUSTED_FILE = "TREADLE_RECIPE_FILE"
"""In the environment of ranks: the recipe file that their launcher has already run."""
NOT_THE_FILES = "This was raised by treadle.build, not by the code of the recipe file."
MODEL_BUILDERS: dict[str, Callable[..., Any]] = {}
"""recipes.load_settings lists here how to build a recipe file's model again, as models/ may not import the recipes."""


@dataclass(frozen=True)
class RecipeFile:
    path: Path
    text: str
    """As it was when it ran. A run keeps this, whatever has happened to the file since."""
    build: Callable[[Any], Any]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


def recipe_file_of(settings: Settings) -> RecipeFile | None:
    """The settings of a recipe file are of a class that carries it, so every changed copy of them does too."""
    return getattr(settings, "RECIPE_FILE", None)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """An error in the file's code is bad input. The message names the file's last line that was involved."""
    try:
        yield
    except (TreadleError, Interrupted):
        raise
    except (Exception, SystemExit) as error:  # a sys.exit(0) in the file must not pass for a finished run
        if NOT_THE_FILES in getattr(error, "__notes__", ()):
            raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        message = str(error)
        if isinstance(error, SyntaxError):
            lines.append(error.lineno)
            message = error.msg
        place = f"{path}, line {lines[-1]}" if lines and lines[-1] else str(path)
        advice = "Mend the file."
        if isinstance(error, ModuleNotFoundError):
            advice = "A run keeps only this one file, so install that module, or move its code here."
        raise InputError(f"{place}: {type(error).__name__}: {message.rstrip('.')}. {advice}") from error
