"""treadle status RUN... [--json]"""

from dataclasses import dataclass

import tyro

from treadle.analysis.runs import find_runs
from treadle.analysis.status import run_status, status_text
from treadle.cli.parsing import parse
from treadle.storage.files import to_json
from treadle.terminal import show


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Show whether each run is running, dead or done, with its step, best step, time left and warnings."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders that contain them."""
    json: bool = False
    """Print a line of JSON for each run."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "status", words)
    statuses = [run_status(run) for run in find_runs(arguments.runs)]
    if arguments.json:
        for status in statuses:
            show(to_json(status))
    else:
        show(status_text(statuses))
