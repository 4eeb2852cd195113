"""treadle check RECIPE [flags] [--json]"""

import json
import sys
from dataclasses import dataclass
from typing import Any

from treadle.cli.parsing import parse_recipe


@dataclass(frozen=True)
class Options:
    json: bool = False
    """Print the lines as JSON."""


def main(words: list[str]) -> None:
    settings, options = parse_recipe("check", words, Options)
    from treadle import api, checks

    lines = api.check(settings)
    if checks.is_silent():
        return
    print(json.dumps(lines) if options.json else _table(lines))
    if any(line["status"] == "fail" for line in lines):
        sys.exit(1)


def _table(lines: list[dict[str, Any]]) -> str:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.1e}" if value else "0"

    rows = [("", "", "difference", "limit", "")]
    for line in lines:
        status = "FAIL" if line["status"] == "fail" else line["status"]
        rows.append((status, line["name"], figure(line["difference"]), figure(line["limit"]), line["detail"]))
    return "\n".join("{:6}{:15}{:12}{:9}{}".format(*row).rstrip() for row in rows)
