"""treadle report RUN... --out FILE.html"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from treadle.analysis.method import Method
from treadle.analysis.runs import find_runs
from treadle.cli.parsing import parse
from treadle.errors import InputError
from treadle.storage.files import write_text


@dataclass(frozen=True, kw_only=True)
class Arguments(Method):
    """One page of plots that needs no network. The runs may still be training."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders of them."""
    out: str = "report.html"
    """The file to write."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "report", words)
    out = Path(arguments.out)
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} is not an HTML file. Give a name such as report.html.")
    runs = find_runs(arguments.runs, arguments.baseline_folders)
    from treadle.analysis.page import render

    write_text(out, render(runs, arguments))
    print(out)
