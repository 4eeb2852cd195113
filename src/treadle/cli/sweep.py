"""treadle sweep RECIPE --vary KEY=A,B [--vary ...] [--pair KEY=A,B KEY=X,Y] [--dry-run] --out DIR [flags]"""

import json
from dataclasses import dataclass

import tyro

from treadle.cli.parsing import parse_changes


@dataclass(frozen=True, kw_only=True)
class Options:
    vary: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """KEY=A,B,...: a setting and its values; give it once for each axis. flops=1e12,4e12 varies the budget, and
    recipe=quick,idea.py the preset or recipe file."""
    pair: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    """KEY=A,B KEY=X,Y: settings that move together, as one axis: A with X, then B with Y."""
    dry_run: bool = False
    """List the runs and their cost, without training."""
    json: bool = False
    """Print the comparison, or the dry run, as JSON."""


def main(words: list[str]) -> None:
    defaults, changes, options = parse_changes("sweep", words, Options)
    from treadle import studies
    from treadle.analysis.compare_text import comparison_text
    from treadle.analysis.sweep_cost import cost_text

    points = studies.points_of_sweep(defaults, changes, options.vary, options.pair)
    if options.dry_run:
        cost = studies.cost_of_sweep(points)
        print(json.dumps(cost) if options.json else cost_text(cost))
        return
    outcome, comparison = studies.run_sweep(points)
    if comparison is not None:
        print(json.dumps(comparison) if options.json else comparison_text(comparison))
    outcome.raise_failures()
