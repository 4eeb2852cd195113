"""treadle train RECIPE [flags]"""

import json
import os
import sys
from typing import Any

from treadle.cli.parsing import parse_recipe
from treadle.run.console import confusions, in_words
from treadle.settings.run import Settings


def main(words: list[str]) -> None:
    settings, _ = parse_recipe("train", words)
    from treadle import api
    from treadle.parallel.launch import is_worker

    if settings.ranks > 1:
        os.environ.setdefault("TREADLE_COMMAND", json.dumps(sys.argv))  # the ranks record what the user typed
    summary = api.train(settings)
    # One process reports: the launcher of --ranks, or under torchrun the first rank.
    if is_worker() and (os.environ["RANK"] != "0" or "TREADLE_LAUNCHER" in os.environ):
        return
    if "steps" in summary:  # ranks that were interrupted early leave no summary
        _print_summary(summary, settings)


def _print_summary(summary: dict[str, Any], settings: Settings) -> None:
    place = f" in {settings.run_folder}" if settings.save else ""
    print(f"{summary['status'].capitalize()}: {summary['steps']:,} steps, {summary['train_seconds']:.1f} s{place}.")
    if summary["eval"] and summary["status"] == "done":
        figures = in_words(summary["eval"])
        if summary["first_eval"]:
            figures += f" (at the start: {in_words(summary['first_eval'])})"
        print(f"Held out: {figures}.")
        for line in confusions(summary["eval"]):
            print(line)
    epilogue = summary.get("epilogue", {})
    for line in epilogue.get("lines", ()):
        print(line)
    if epilogue.get("samples"):
        print(f"\n{epilogue['samples'][0]}")
