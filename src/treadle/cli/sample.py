"""treadle sample MODEL --prompt TEXT, or --data FILE"""

import contextlib
import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.cli.parsing import LoadArguments, ReadArguments, parse, values_of
from treadle.errors import InputError, SettingsError
from treadle.settings.sampling import Sampling
from treadle.settings.values import Size, flag
from treadle.storage.files import read_text
from treadle.terminal import show

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel


@dataclass(frozen=True, kw_only=True)
class Arguments(Sampling, ReadArguments, LoadArguments):
    """Generate text from a prompt, or a completion for each record of --data. An encoder fills in masks instead."""

    prompt: str = ""
    """The text to continue. With --tools, it is a user's message."""
    data: tuple[str, ...] = ()
    """Files of prompts, questions, conversations or texts to complete in batches. Each gives a line of JSON."""
    samples: Size = 1
    """Number of completions for each prompt."""
    tools: str | None = None
    """A JSON file with the schemas of the tools that the model may call."""
    context: str | None = None
    """For a writer, a file with the text that it reads first."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "sample", words)
    reading = values_of(arguments, ReadArguments)
    if arguments.data and arguments.prompt:
        raise SettingsError("--prompt and --data both give what to complete. Leave one out.")
    for key, value in reading.items():
        if value and not arguments.data:
            raise SettingsError(f"{flag(key)} says how to read --data, and none is given. Leave it out.")
    from treadle.inference.tools import read_tools

    options = values_of(arguments, Sampling)
    if arguments.tools is not None:
        options["tools"] = read_tools(arguments.tools)
    loaded = arguments.load()
    if arguments.context is not None:
        if loaded.model.task != "writer":
            raise SettingsError("--context is for writer models, and this is not one. Put the text in --prompt.")
        options["context"] = read_text(Path(arguments.context))

    if arguments.data:
        del reading["data"]
        _complete_data(loaded, arguments, reading, options)
    elif arguments.samples > 1 or arguments.tools is not None:
        _complete_prompt(loaded, arguments, options)
    else:
        for piece in loaded.stream(arguments.prompt, **options):
            show(piece, end="", flush=True)
        show()


def _complete_data(loaded: "LoadedModel", arguments: Arguments, reading: dict[str, Any], options: Any) -> None:
    from treadle.inference.progress import with_progress
    from treadle.inference.result_files import json_line

    results = loaded.complete_files(*arguments.data, samples=arguments.samples, **reading, **options)
    total = None
    if sys.stderr.isatty():  # the bar needs a count, for which the files are read once more, in silence
        with contextlib.redirect_stderr(io.StringIO()):
            total = arguments.samples * sum(1 for _ in loaded.prompt_rows(arguments.data, reading))
    for result in with_progress(results, "completions", total):
        show(json_line(result), flush=True)


def _complete_prompt(loaded: "LoadedModel", arguments: Arguments, options: Any) -> None:
    from treadle.inference.tools import Call

    prompt: Any = arguments.prompt
    if arguments.tools is not None:
        prompt = [{"role": "user", "content": prompt}]
    for number, result in enumerate(loaded.complete([prompt], samples=arguments.samples, **options)):
        if result["completion"] is None:
            raise InputError(f"--prompt: {result['error']}")
        calls = [str(Call(**call["function"])) for call in result.get("tool_calls", ())]
        if number > 0:
            show("---")
        show("\n".join(filter(None, [result["completion"], *calls])))
