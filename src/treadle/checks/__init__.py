"""`treadle check`: fast code against its reference, on a few sequences of the user's job. It keeps no files."""

from collections.abc import Callable
from typing import Any

from treadle import collectives
from treadle.checks.checked_job import CheckedJob
from treadle.checks.suite import check_here
from treadle.errors import SettingsError
from treadle.job import Job
from treadle.parallel import launch
from treadle.parallel.results import launch_for_result


def run(build: Callable[[], Job], launchable: bool = True) -> list[dict[str, Any]]:
    """`build` makes a fresh job each time. It is `launchable` if its settings alone would make it elsewhere."""
    if collectives.ranks() > 1:
        raise SettingsError("check begins in one process, and joins the ranks itself. Call it before anything does.")
    checked = CheckedJob(build)
    if checked.settings.ranks == 1 or launch.is_worker():
        return check_here(checked)
    if not launchable:
        raise SettingsError("A job of your own takes its ranks from torchrun. Leave out ranks, and start it so.")
    return launch_for_result(checked.settings, "check")
