"""Telling the user when a step has too few rows for the ranks."""

from treadle.job import Job
from treadle.parallel.grid import Grid

LEAST_BUSY_SHARE = 0.75


def idling_advice(job: Job, grid: Grid) -> str | None:
    """None if the ranks have nearly even shares of the rows."""
    if job.settings.draws_completions:  # the ranks share out the completions, and not the prompts
        return None
    rows = job.stream.size(0)
    _, most_rows = grid.rows(rows, rank=0)
    even_rows = most_rows * grid.peers
    busy_share = rows / even_rows
    if busy_share > LEAST_BUSY_SHARE:
        return None
    return (
        f"A batch size of {rows:,} keeps {grid.peers:,} ranks only {busy_share:.0%} busy. The batch size does not "
        "follow --ranks, so that a run gives the same result on any number of them. Use fewer ranks, or start a new "
        f"run with --batch-rows {even_rows}, which gives each rank an equal share."
    )
