"""treadle check RECIPE [flags] [--json]"""

import sys
from dataclasses import dataclass
from typing import Any

from treadle.cli.parsing import parse_recipe
from treadle.storage.files import to_json
from treadle.terminal import show


@dataclass(frozen=True)
class Options:
    """Check on your own model and data that packing, fused kernels and parallelism agree with plain reference code."""

    json: bool = False
    """Print the results as JSON."""


def main(words: list[str]) -> None:
    settings, options = parse_recipe("check", words, Options)
    from treadle import api
    from treadle.parallel.results import prints_result

    results = api.check(settings)
    if not prints_result():
        return
    show(to_json(results) if options.json else _table(results))
    if any(result["status"] == "fail" for result in results):
        sys.exit(1)


def _table(results: list[dict[str, Any]]) -> str:
    lines = [_line("", "", "difference", "limit", "")]
    for result in results:
        status = "FAIL" if result["status"] == "fail" else result["status"]
        difference = _figure(result["difference"])
        limit = _figure(result["limit"])
        lines.append(_line(status, result["name"], difference, limit, result["detail"]))
    return "\n".join(lines)


def _line(status: str, name: str, difference: str, limit: str, detail: str) -> str:
    return f"{status:6}{name:15}{difference:12}{limit:9}{detail}".rstrip()


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    if value == 0:
        return "0"
    return f"{value:.1e}"
