"""treadle compare RUN... [--baseline RUN] [--json]"""

import json
from dataclasses import dataclass

import tyro

from treadle.analysis.compare import Method, compare
from treadle.analysis.compare_text import comparison_text
from treadle.analysis.runs import find_runs, is_run
from treadle.cli.parsing import parse
from treadle.errors import notice


@dataclass(frozen=True, kw_only=True)
class Arguments(Method):
    """The settings that differ, beside loss, FLOPs and time. Seeds are grouped, and noise is called noise."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders of them."""
    json: bool = False
    """Print every figure as JSON."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "compare", words)
    runs = find_runs(arguments.runs, arguments.baseline_folders)
    # A sweep's failed runs need not hide the rest. Against a baseline they must: dropping a bad seed flatters a change.
    if not arguments.baseline and not any(map(is_run, arguments.runs)) and any(run.status == "done" for run in runs):
        for run in runs:
            if run.status != "done":
                notice(f"{run.name} is left out: it has not finished ({run.status}).")
        runs = [run for run in runs if run.status == "done"]
    comparison = compare(runs, arguments)
    print(json.dumps(comparison) if arguments.json else comparison_text(comparison))
