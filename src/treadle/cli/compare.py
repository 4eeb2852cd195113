"""treadle compare RUN... [--baseline RUN] [--json]"""

from dataclasses import dataclass

import tyro

from treadle.analysis.compare import compare, runs_to_compare
from treadle.analysis.compare_text import comparison_text
from treadle.analysis.method import Method
from treadle.cli.parsing import parse
from treadle.storage.files import to_json
from treadle.terminal import show


@dataclass(frozen=True, kw_only=True)
class Arguments(Method):
    """Rank runs by a validation metric, beside the settings in which they differ. Seeds are grouped for error bars."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders that contain them."""
    json: bool = False
    """Print the full results as JSON."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "compare", words)
    runs = runs_to_compare(arguments.runs, arguments)
    comparison = compare(runs, arguments)
    show(to_json(comparison) if arguments.json else comparison_text(comparison))
