"""The command line: a module for each command, which parses, calls and prints. torch is imported only after parsing."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NamedTuple

from treadle import __version__
from treadle.errors import SIGPIPE, Interrupted, SettingsError, TreadleError, fit_to_show, mute, notice, suggestion
from treadle.ops.cpu.allocator import tuning_allowed
from treadle.parallel.failure import fail
from treadle.storage.files import NO_ROOM
from treadle.terminal import show, show_unescaped


class Command(NamedTuple):
    run: Callable[[list[str]], None]
    """Takes the words after the command's name."""
    summary: str


# Each imports its module only when it runs, so that `treadle --help` need not load tyro, numpy and the recipes.


def _train(words: list[str]) -> None:
    from treadle.cli.train import main

    main(words)


def _sample(words: list[str]) -> None:
    from treadle.cli.sample import main

    main(words)


def _chat(words: list[str]) -> None:
    from treadle.cli.chat import main

    main(words)


def _eval(words: list[str]) -> None:
    from treadle.cli.eval import main

    main(words)


def _score(words: list[str]) -> None:
    from treadle.cli.score import main

    main(words)


def _harness(words: list[str]) -> None:
    from treadle.cli.harness import main

    main(words)


def _data(words: list[str]) -> None:
    from treadle.cli.data import main

    main(words)


def _export(words: list[str]) -> None:
    from treadle.cli.export import main

    main(words)


def _plan(words: list[str]) -> None:
    from treadle.cli.plan import main

    main(words)


def _check(words: list[str]) -> None:
    from treadle.cli.check import main

    main(words)


def _bench(words: list[str]) -> None:
    from treadle.cli.bench import main

    main(words)


def _sweep(words: list[str]) -> None:
    from treadle.cli.sweep import main

    main(words)


def _compare(words: list[str]) -> None:
    from treadle.cli.compare import main

    main(words)


def _report(words: list[str]) -> None:
    from treadle.cli.report import main

    main(words)


def _status(words: list[str]) -> None:
    from treadle.cli.status import main

    main(words)


COMMANDS = {
    "train": Command(_train, "Train a model. The same command again resumes."),
    "status": Command(_status, "Whether runs are running, dead or done, and what they have said."),
    "sample": Command(_sample, "Continue a prompt, or complete a file of them."),
    "chat": Command(_chat, "Talk to a fine-tuned model."),
    "eval": Command(_eval, "Loss and bits per byte, accuracy, or a reward, over a data set."),
    "score": Command(_score, "Log-probabilities or a label for each record."),
    "harness": Command(_harness, "Run benchmarks of lm-evaluation-harness."),
    "data": Command(_data, "Show records as they were understood, or tokenize them ahead of time."),
    "export": Command(_export, "Write a model folder from a run."),
    "plan": Command(_plan, "What train would do: size, memory and time."),
    "check": Command(_check, "Compare each fast path with its slow twin, on your model and data."),
    "bench": Command(_bench, "Time the training step under a layout."),
    "sweep": Command(_sweep, "Train a grid of runs."),
    "compare": Command(_compare, "Set runs side by side."),
    "report": Command(_report, "Write a page of plots."),
}


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    if argv is None:  # the process is this command's own
        _set_up_process()
    try:
        with tuning_allowed():
            _run(words)
        show_unescaped("", flush=True)  # here, where a closed pipe or a full disk is still handled
    except TreadleError as error:
        notice(f"treadle: {error}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        notice("treadle: interrupted.")
        raise Interrupted(signal.SIGINT) from None
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        mute(sys.stdout)
        raise Interrupted(SIGPIPE) from None
    except OSError as error:
        if error.filename == "stdout":
            mute(sys.__stdout__)
        sys.exit(fit_to_show(f"treadle: {_described(error)} Then run the same command again."))
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        sys.exit("treadle: out of memory. Lower --micro-rows or --seq-len, or take a smaller model.")


def _set_up_process() -> None:
    sys.excepthook = _show_traceback
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a file name that is not UTF-8 keeps its bytes


def _show_traceback(kind: type[BaseException], error: BaseException, place: TracebackType | None) -> None:
    sys.stderr.write(fit_to_show("".join(traceback.format_exception(kind, error, place))))


def _described(error: OSError) -> str:
    if error.errno in NO_ROOM and error.filename:
        fix = "Make room there, or raise the quota or the limit on file size."
        return f"cannot write {error.filename}: {error.strerror}. {fix}"
    return f"{error}. Mend that."


def _is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error)


def _run(words: list[str]) -> None:
    try:
        _dispatch(words)
    except Exception as error:
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            fail(error)  # a normal exit would wait for the other ranks, which wait for this one
        raise


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:9}{command.summary}" for name, command in COMMANDS.items())
        show(f"usage: treadle COMMAND [--help]\n\n{listing}\n\nTo begin: treadle train quick --data book.txt")
    elif words[0] == "--version":
        show(__version__)
    elif words[0] not in COMMANDS:
        raise SettingsError(f"unknown command {words[0]!r}. {suggestion(words[0], COMMANDS)}")
    else:
        COMMANDS[words[0]].run(words[1:])
