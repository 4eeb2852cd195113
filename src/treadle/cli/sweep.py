"""treadle sweep RECIPE --vary KEY=A,B [--vary ...] [--pair KEY=A,B KEY=X,Y] [--dry-run] --out DIR [flags]"""

from dataclasses import dataclass

import tyro

from treadle.cli.parsing import parse_changes
from treadle.storage.files import to_json
from treadle.terminal import show


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train a run for every combination of some settings, and compare them. The same command again resumes the
    sweep."""

    vary: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """A setting and its values, as in optim.lr=0.01,0.02. Repeat the flag for each axis of the grid. flops=1e12,4e12
    varies the compute budget, and recipe=quick,idea.py varies the preset or recipe file."""
    pair: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    """Settings that vary together, as in KEY=A,B KEY=X,Y. They form one axis: A with X, then B with Y."""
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
        show(to_json(cost) if options.json else cost_text(cost))
        return
    outcome, comparison = studies.run_sweep(points)
    if comparison is not None:
        show(to_json(comparison) if options.json else comparison_text(comparison))
    outcome.raise_failures()
