"""treadle train RECIPE [flags]"""

import io
import json
import os
import signal
import sys
from contextlib import redirect_stdout
from typing import Any

from treadle.cli.parsing import parse_recipe
from treadle.errors import notice
from treadle.run import log
from treadle.run.console import confusions, in_words, next_commands
from treadle.settings.recipe_file import recipe_file_of
from treadle.settings.run import Settings
from treadle.terminal import show


@log.recording()
def main(words: list[str]) -> None:
    if hasattr(signal, "SIGUSR1"):  # it asks for a save, and must not end a run that has nothing to save yet
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    settings, _ = parse_recipe("train", words)
    from treadle import api
    from treadle.parallel.launch import has_launcher, is_worker

    if settings.ranks > 1:
        os.environ.setdefault("TREADLE_COMMAND", json.dumps(sys.argv))  # the ranks record what the user typed
    summary = api.train(settings)
    # One process reports: the launcher of --ranks, or under torchrun the first rank.
    if is_worker() and (os.environ["RANK"] != "0" or has_launcher()):
        return
    with redirect_stdout(io.StringIO()) as printed:
        _print_summary(summary, settings)
    log.add("result", printed.getvalue().rstrip())
    show(printed.getvalue(), end="", flush=True)
    if settings.save:
        trusted = settings.trust_remote_code or recipe_file_of(settings) is not None
        notice(f"\n{next_commands(summary, settings.run_folder, trusted)}", "progress")


def _what_ships(summary: dict[str, Any]) -> str | None:
    """A sentence, unless it is simply the last step. A summary of version 0.1 does not say."""
    model = summary.get("model")
    if model is None:
        return None
    step = model["step"]
    weights = "the moving average at step" if model["weights"] == "ema" else "step"
    if step == 0:
        return "No later step was better, so the model is step 0: the weights that the run started from."
    if step < summary["steps"]:
        sentence = f"The model is {weights} {step:,}, the best."
        if summary["last_eval"]:
            sentence += f" The latest evaluation gave {in_words(summary['last_eval'])}."
        return sentence
    if model["weights"] == "ema":
        return f"The model is {weights} {step:,}."
    return None


def _print_summary(summary: dict[str, Any], settings: Settings) -> None:
    place = f" in {settings.run_folder}" if settings.save else ""
    outcome = "Stopped early" if summary["stopped_early"] else summary["status"].capitalize()
    show(f"{outcome}: {summary['steps']:,} steps, {summary['train_seconds']:.1f} s{place}.")
    if sentence := _what_ships(summary):
        show(sentence)
    if summary["eval"]:
        figures = in_words(summary["eval"])
        if summary["first_eval"]:
            figures += f" (at the start: {in_words(summary['first_eval'])})"
        show(f"Held out: {figures}.")
        for line in confusions(summary["eval"]):
            show(line)
    first = summary.get("first_evaluations") or {}
    for name, result in (summary.get("evaluations") or {}).items():
        if name.startswith("task/"):
            show(f"{name}: {in_words(result)} (at the start: {in_words(first.get(name, {}))}).")
    epilogue = summary.get("epilogue", {})
    for line in epilogue.get("lines", ()):
        show(line)
    if epilogue.get("samples"):
        show(f"\n{epilogue['samples'][0]}")
