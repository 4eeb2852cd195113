"""treadle report RUN... --out FILE.html"""

from dataclasses import dataclass

import tyro

from treadle import studies
from treadle.analysis.method import Method
from treadle.cli.parsing import parse, values_of


@dataclass(frozen=True, kw_only=True)
class Arguments(Method):
    """One page of plots that needs no network. The runs may still be training."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders of them."""
    out: str = "report.html"
    """The file to write."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "report", words)
    print(studies.report(*arguments.runs, out=arguments.out, **values_of(arguments, Method)))
