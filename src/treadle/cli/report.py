"""treadle report RUN... --out FILE.html"""

from dataclasses import dataclass

import tyro

from treadle import studies
from treadle.analysis.method import Method
from treadle.cli.parsing import parse, values_of
from treadle.terminal import show


@dataclass(frozen=True, kw_only=True)
class Arguments(Method):
    """Write an HTML page of loss curves and other plots, which opens offline. The runs may still be training."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders that contain them."""
    out: str = "report.html"
    """The HTML file to write."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "report", words)
    show(studies.report(*arguments.runs, out=arguments.out, **values_of(arguments, Method)))
