"""treadle bench RECIPE [flags] [--json]"""

from dataclasses import dataclass

from treadle.analysis.bench_text import bench_text
from treadle.cli.parsing import parse_changes
from treadle.settings.values import Count
from treadle.storage.files import to_json
from treadle.terminal import show


@dataclass(frozen=True, kw_only=True)
class Options:
    """Time a few training steps, and report throughput, MFU and peak memory. It runs 4 steps unless you give
    --steps."""

    warmup: Count = 1
    """Number of first steps to leave out of the timings. --steps counts them too."""
    bf16_parameters: bool = False
    """Keep the weights and optimizer state in bf16. This is for comparing with benchmarks that do so. Training never
    does."""
    json: bool = False
    """Print the full results and settings as JSON."""


def main(words: list[str]) -> None:
    defaults, changes, options = parse_changes("bench", words, Options)
    from treadle import studies
    from treadle.parallel.results import prints_result

    result = studies.bench(defaults, warmup=options.warmup, bf16_parameters=options.bf16_parameters, **changes)
    if prints_result():
        show(to_json(result) if options.json else bench_text(result))
