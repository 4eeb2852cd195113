"""treadle harness MODEL --tasks NAME... [the flags of lm-eval]"""

import sys
from dataclasses import dataclass
from typing import Any

import tyro

from treadle.cli.parsing import LoadArguments, exit_if_help, range_checked
from treadle.errors import SettingsError, import_extra
from treadle.settings.values import Size


@dataclass(frozen=True, kw_only=True)
class Arguments(LoadArguments):
    """Run benchmarks with lm-evaluation-harness. Flags that are not listed here, such as --tasks, are passed on to
    it."""

    loops: Size | None = None
    """The loop count of a looped model. Default: the model's own."""
    max_length: Size | None = None
    """The longest request, in tokens. A longer one is truncated on the left. Default: the model's context length."""


def main(words: list[str]) -> None:
    exit_if_help("harness", Arguments, words)
    parsed, theirs = tyro.cli(Arguments, args=words, prog="treadle harness", return_unknown_args=True)
    arguments = range_checked(parsed)
    if not theirs:
        raise SettingsError("Name the tasks to run, as in --tasks piqa. `lm-eval ls tasks` lists them.")
    import_extra("lm_eval", "harness", "Running lm-evaluation-harness")
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.registry import register_model

    from treadle.inference.harness import HarnessModel

    loaded = arguments.load()

    @register_model("treadle")
    class Opened(HarnessModel):
        def __init__(self, **_: Any) -> None:  # the harness offers a batch size and a device, which treadle chooses
            super().__init__(loaded, loops=arguments.loops, max_length=arguments.max_length)

    # The harness takes its flags only from sys.argv. It names its results after `model`.
    before = sys.argv
    sys.argv = ["lm-eval", "--model", "treadle", "--model_args", f"model={arguments.model}", *theirs]
    try:
        cli_evaluate()
    finally:
        sys.argv = before
