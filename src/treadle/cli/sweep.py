"""treadle sweep RECIPE --vary KEY=A,B [--vary ...] --out DIR [flags]"""

from dataclasses import dataclass

import tyro

from treadle.analysis.sweep import sweep_points
from treadle.cli.parsing import parse_recipe
from treadle.recipes import registry


@dataclass(frozen=True, kw_only=True)
class Options:
    vary: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """KEY=A,B,...: a setting and its values; give it once for each axis. flops=1e12,4e12 varies the budget."""


def main(words: list[str]) -> None:
    base, options = parse_recipe("sweep", words, Options)
    points = sweep_points(base, options.vary)
    from treadle import api
    from treadle.analysis.compare import compare
    from treadle.analysis.compare_text import comparison_text
    from treadle.analysis.method import Method
    from treadle.analysis.runs import find_runs
    from treadle.analysis.sweep_training import train_sweep

    outcome = train_sweep(points, api.train, registry.build)
    if outcome.finished:
        comparison = compare(find_runs(outcome.finished), Method())
        print(comparison_text(comparison))
    outcome.raise_failures()
