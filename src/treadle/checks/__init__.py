"""The twins that `treadle check` compares, on a few rows of the user's own job. Everything is written to scratch."""

import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treadle import collectives
from treadle.checks import outputs, runs, steps
from treadle.checks.lines import CheckResult
from treadle.checks.subject import CheckedJob
from treadle.errors import SettingsError, notice
from treadle.job import Job
from treadle.parallel import launch
from treadle.storage.files import read_json, write_json

_RESULTS = "TREADLE_CHECK_RESULTS"


def run(build: Callable[[], Job], launchable: bool = True) -> list[dict[str, Any]]:
    """`build` makes a fresh job each time. It is `launchable` if its settings alone would make it elsewhere."""
    if collectives.ranks() > 1:
        raise SettingsError("check begins in one process, and joins the ranks itself. Call it before anything does.")
    subject = CheckedJob(build)
    if subject.settings.ranks > 1 and not launch.is_worker():
        if not launchable:
            raise SettingsError("A job of your own takes its ranks from torchrun. Leave out ranks, and start it so.")
        return _launched(subject)
    with tempfile.TemporaryDirectory(prefix="treadle-check-") as scratch:
        first, lines = os.environ.get("RANK", "0") == "0", []
        if first:
            notice(f"Checking on {subject.rows} rows of up to {subject.width:,} tokens.")
            lines = list(_alone(subject, Path(scratch)))
        lines += runs.layout(subject, Path(scratch), first)
    results = [asdict(line) for line in lines]
    if first and _RESULTS in os.environ:
        write_json(Path(os.environ[_RESULTS]), {"lines": results})
    return results


def is_silent() -> bool:
    """True in a process whose results another one prints."""
    return _RESULTS in os.environ or os.environ.get("RANK", "0") != "0"


def _alone(subject: CheckedJob, scratch: Path) -> Iterator[CheckResult]:
    yield outputs.example(subject)
    yield from outputs.of_model(subject)
    yield from steps.gradients(subject)
    yield steps.optimizer(subject)
    yield from runs.alone(subject, scratch)


def _launched(subject: CheckedJob) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ[_RESULTS] = str(file := Path(folder) / "results.json")
        try:
            launch.launch(subject.settings, "check")
        finally:
            del os.environ[_RESULTS]
        if not file.exists():
            raise KeyboardInterrupt
        return read_json(file)["lines"]
