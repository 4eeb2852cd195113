"""The command line: a module for each command, which parses, calls and prints. torch is imported only after parsing."""

import io
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from types import TracebackType
from typing import NamedTuple

from treadle import __version__
from treadle.errors import SIGPIPE, Interrupted, SettingsError, TreadleError, fit_to_show, mute, notice, suggestion
from treadle.ops.cpu.allocator import tuning_allowed
from treadle.parallel.failure import fail, is_worker, skipping_teardown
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


def _cache(words: list[str]) -> None:
    from treadle.cli.cache import main

    main(words)


COMMANDS = {
    "train": Command(_train, "Pretrain or fine-tune a model. The same command again resumes."),
    "status": Command(_status, "Show whether runs are running, dead or done, and their warnings."),
    "sample": Command(_sample, "Generate text from a prompt, or from a file of prompts."),
    "chat": Command(_chat, "Chat with a fine-tuned model."),
    "eval": Command(_eval, "Evaluate a model's loss, accuracy or reward on a dataset."),
    "score": Command(_score, "Give each record its log-probabilities, a label or a reward."),
    "harness": Command(_harness, "Run benchmarks with lm-evaluation-harness."),
    "data": Command(_data, "Show how a dataset is read, or tokenize it ahead of time."),
    "export": Command(_export, "Export a model for transformers, or as GGUF for llama.cpp."),
    "plan": Command(_plan, "Show a run's size, memory and time, without training."),
    "check": Command(_check, "Check the fast code against plain code, on your model and data."),
    "bench": Command(_bench, "Measure the speed and memory of a training step."),
    "sweep": Command(_sweep, "Train a run for each combination of some settings."),
    "compare": Command(_compare, "Rank runs, with error bars from their seeds."),
    "report": Command(_report, "Write an HTML page of loss curves and other plots."),
    "cache": Command(_cache, "List or clear cached tokenizers, tokens and downloads."),
}

HELP = """usage: treadle COMMAND [flags]

treadle pretrains, fine-tunes (SFT, LoRA) and post-trains (DPO, GRPO) language
models, on a laptop or a cluster.

Commands:
{commands}

To begin:
  treadle train demo                    Train for a minute, with no data needed
  treadle train quick --data book.txt   Pretrain a small model on your own text
  treadle train --help                  List the recipes, or kinds of training
  treadle train chat --help             See how to fine-tune a model

`treadle COMMAND --help` explains a command, and `treadle --version` gives the
version. If you come from TRL, axolotl or nanochat, type the flags that you
know: treadle answers with its own."""


def main(argv: list[str] | None = None) -> None:
    if argv is not None:
        _run_and_report(argv)
        return
    # The process is this command's own.
    _set_up_process()
    with skipping_teardown() if is_worker() else nullcontext():
        _run_and_report(sys.argv[1:])


def _run_and_report(words: list[str]) -> None:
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
        sys.exit(fit_to_show(f"treadle: {_described(error)}, and run the same command again."))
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
        fix = "Make room there, or raise the quota or the limit on file size"
        return f"cannot write {error.filename}: {error.strerror}. {fix}"
    return f"{error}. Fix that"


def _is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error)


def _run(words: list[str]) -> None:
    try:
        _dispatch(words)
    except Exception as error:
        if is_worker():
            fail(error)  # a normal exit would wait for the other ranks, which wait for this one
        raise


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in ("help", "-h", "--help", "--help-all"):
        listing = "\n".join(f"  {name:9}{command.summary}" for name, command in COMMANDS.items())
        show(HELP.format(commands=listing))
    elif words[0] == "--version":
        show(__version__)
    elif words[0] not in COMMANDS:
        raise SettingsError(f"unknown command {words[0]!r}. {_advice(words[0])}")
    else:
        COMMANDS[words[0]].run(words[1:])


def _advice(word: str) -> str:
    from treadle.recipes.registry import presets
    from treadle.settings.foreign import command_for

    if word in presets():
        return f"Use `treadle train {word}`."
    command = command_for(word)
    if command is not None:
        return f"Use `{command}`."
    return suggestion(word, COMMANDS, least_similarity=0.6) or "`treadle --help` lists the commands."
