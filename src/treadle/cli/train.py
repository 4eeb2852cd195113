"""treadle train RECIPE [flags]"""

import json
import os
import sys

from treadle.cli.parsing import parse_recipe


def main(words: list[str]) -> None:
    settings, _ = parse_recipe("train", words)
    from treadle import api
    from treadle.parallel.launch import is_worker
    from treadle.run.console import confusions, in_words

    if settings.ranks > 1:
        os.environ.setdefault("TREADLE_COMMAND", json.dumps(sys.argv))  # the ranks record what the user typed
    summary = api.train(settings)
    if (is_worker() and (os.environ["RANK"] != "0" or "TREADLE_LAUNCHER" in os.environ)) or "steps" not in summary:
        return
    place = f" in {settings.run_folder}" if settings.save else ""
    print(f"{summary['status'].capitalize()}: {summary['steps']:,} steps, {summary['train_seconds']:.1f} s{place}.")
    if summary["eval"] and summary["status"] == "done":
        before = f" (at the start: {in_words(summary['first_eval'])})" if summary["first_eval"] else ""
        print(f"Held out: {in_words(summary['eval'])}{before}.", *confusions(summary["eval"]), sep="\n")
    for line in summary.get("epilogue", {}).get("lines", ()):
        print(line)
    for sample in summary.get("epilogue", {}).get("samples", ())[:1]:
        print(f"\n{sample}")
