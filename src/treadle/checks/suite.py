"""All the checks, in their order."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treadle.checks.checked_job import CheckedJob
from treadle.checks.example import check_example
from treadle.checks.outputs import check_outputs
from treadle.checks.results import CheckResult
from treadle.checks.runs import check_layout, check_short_run
from treadle.checks.steps import check_gradients, check_optimizer, check_preparation
from treadle.errors import notice
from treadle.parallel.results import hand_back


def check_here(checked: CheckedJob) -> list[dict[str, Any]]:
    """In a single process, or on each of the ranks. Only the first runs the checks that need no others."""
    results: list[CheckResult] = []
    with tempfile.TemporaryDirectory(prefix="treadle-check-") as scratch:
        if checked.is_first_rank:
            notice(f"Checking on {checked.rows} sequences of up to {checked.seq_len:,} tokens.")
            results += _single_process_checks(checked, Path(scratch))
        results += check_layout(checked, Path(scratch))
    report = [asdict(result) for result in results]
    hand_back(report)
    return report


def _single_process_checks(checked: CheckedJob, scratch: Path) -> Iterator[CheckResult]:
    yield check_example(checked)
    yield from check_outputs(checked)
    yield from check_gradients(checked)
    yield from check_preparation(checked)
    yield check_optimizer(checked)
    yield from check_short_run(checked, scratch)
