"""treadle bench RECIPE [flags] [--json]"""

import json
import os
from dataclasses import dataclass

from treadle.analysis.bench_text import bench_text
from treadle.cli.parsing import parse_changes
from treadle.settings.values import Count


@dataclass(frozen=True, kw_only=True)
class Options:
    warmup: Count = 1
    """Steps to leave out of the rates. --steps counts them too, and is 4 unless it is typed."""
    bf16_parameters: bool = False
    """Hold parameters and optimizer state in bf16, to compare with benchmarks that do. Training never does."""
    json: bool = False
    """Print every figure and setting as JSON."""


def main(words: list[str]) -> None:
    defaults, changes, options = parse_changes("bench", words, Options)
    from treadle import studies
    from treadle.parallel import launch

    result = studies.bench(defaults, warmup=options.warmup, bf16_parameters=options.bf16_parameters, **changes)
    if not launch.has_launcher() and os.environ.get("RANK", "0") == "0":
        print(json.dumps(result) if options.json else bench_text(result))
