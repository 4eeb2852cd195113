"""treadle report RUN... --out FILE.html"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from treadle.analysis.method import Method
from treadle.analysis.runs import find_runs
from treadle.cli.parsing import parse
from treadle.errors import InputError
from treadle.storage.outputs import local_output, writing_file


@dataclass(frozen=True, kw_only=True)
class Arguments(Method):
    """One page of plots that needs no network. The runs may still be training."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders of them."""
    out: str = "report.html"
    """The file to write."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "report", words)
    out = local_output(arguments.out)
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} is not an HTML file. Give a name such as report.html.")
    runs = find_runs(arguments.runs, arguments.baseline_folders)
    from treadle.analysis.page import render

    with writing_file(out, "an earlier report", _is_report) as scratch:
        scratch.write_text(render(runs, arguments), encoding="utf-8")
    print(out)


def _is_report(file: Path) -> bool:
    with file.open("rb") as page:
        return b"<title>treadle: " in page.read(4096)
