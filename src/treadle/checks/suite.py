"""All the checks in their order, and the processes that run them."""

import os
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
from treadle.parallel import launch
from treadle.storage.files import read_json, write_json

_RESULTS_FILE = "TREADLE_CHECK_RESULTS"
"""Names the file in which the ranks of --ranks leave the results for their launcher."""


def check_here(checked: CheckedJob) -> list[dict[str, Any]]:
    """In a single process, or on each of the ranks. Only the first runs the checks that need no others."""
    results: list[CheckResult] = []
    with tempfile.TemporaryDirectory(prefix="treadle-check-") as scratch:
        if checked.is_first_rank:
            notice(f"Checking on {checked.rows} sequences of up to {checked.seq_len:,} tokens.")
            results += _single_process_checks(checked, Path(scratch))
        results += check_layout(checked, Path(scratch))
    report = [asdict(result) for result in results]
    if checked.is_first_rank and _RESULTS_FILE in os.environ:
        write_json(Path(os.environ[_RESULTS_FILE]), {"results": report})
    return report


def check_on_new_ranks(checked: CheckedJob) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "results.json"
        os.environ[_RESULTS_FILE] = str(file)
        try:
            launch.launch(checked.settings, "check")
        finally:
            del os.environ[_RESULTS_FILE]
        if not file.exists():  # the ranks ended with no error and no results, so on a signal
            raise KeyboardInterrupt
        return read_json(file)["results"]


def is_silent() -> bool:
    """True in a process whose results another one prints."""
    return _RESULTS_FILE in os.environ or os.environ.get("RANK", "0") != "0"


def _single_process_checks(checked: CheckedJob, scratch: Path) -> Iterator[CheckResult]:
    yield check_example(checked)
    yield from check_outputs(checked)
    yield from check_gradients(checked)
    yield from check_preparation(checked)
    yield check_optimizer(checked)
    yield from check_short_run(checked, scratch)
