"""The command line: a module for each command, which parses, calls and prints. torch is imported only after parsing."""

import importlib
import os
import sys

from treadle import __version__
from treadle.errors import SettingsError, TreadleError, notice, suggestion
from treadle.parallel.failure import fail

COMMANDS = {
    "train": "Train a model. The same command again resumes.",
    "sample": "Continue a prompt.",
    "chat": "Talk to a fine-tuned model.",
    "eval": "Loss and bits per byte, or accuracy, over a data set.",
    "score": "Log-probabilities or a label for each record.",
    "data": "Show records as they were understood, or tokenize them ahead of time.",
    "export": "Write a model folder from a run.",
    "plan": "What train would do: size, memory and time.",
    "check": "Compare each fast path with its slow twin, on your model and data.",
    "bench": "Time the training step under a layout.",
    "sweep": "Train a grid of runs.",
    "compare": "Set runs side by side.",
    "report": "Write a page of plots.",
}


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    try:
        _run(words)
    except TreadleError as error:
        notice(f"treadle: {error}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit("treadle: interrupted.")
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        sys.exit(f"treadle: {error}. Mend that and run the same command again.")


def _run(words: list[str]) -> None:
    try:
        _dispatch(words)
    except Exception as error:
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            fail(error)  # a normal exit would wait for the other ranks, which wait for this one
        raise


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: treadle COMMAND [--help]\n\n{listing}\n\nTo begin: treadle train quick --data book.txt")
    elif words[0] == "--version":
        print(__version__)
    elif words[0] not in COMMANDS:
        raise SettingsError(f"unknown command {words[0]!r}. {suggestion(words[0], COMMANDS)}")
    else:
        importlib.import_module(f"treadle.cli.{words[0]}").main(words[1:])
