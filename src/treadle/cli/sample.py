"""treadle sample MODEL --prompt TEXT"""

from dataclasses import dataclass
from pathlib import Path

from treadle.cli.parsing import LoadArguments, parse, values_of
from treadle.errors import SettingsError
from treadle.settings.sampling import Sampling
from treadle.storage.files import read_text


@dataclass(frozen=True, kw_only=True)
class Arguments(Sampling, LoadArguments):
    """Print what follows a prompt. An encoder fills the prompt's masks instead."""

    prompt: str = ""
    """The text to continue."""
    context: str | None = None
    """For a writer: a file with the text to read first."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "sample", words)
    loaded = arguments.load()
    options = values_of(arguments, Sampling)
    if arguments.context is not None:
        if loaded.model.task != "writer":
            raise SettingsError("--context is for writer models, and this is not one. Put the text in --prompt.")
        options["context"] = read_text(Path(arguments.context))
    for piece in loaded.stream(arguments.prompt, **options):
        print(piece, end="", flush=True)
    print()
