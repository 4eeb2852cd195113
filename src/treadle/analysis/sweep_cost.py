"""A sweep's dry run: each run's size and cost, from its plan."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.analysis.formatting import aligned, counted, in_bytes
from treadle.analysis.plan import share_to_train
from treadle.analysis.runs import LoggedRun, is_run
from treadle.analysis.sweep import SweepPoint
from treadle.analysis.sweep_training import sized_to_budget
from treadle.analysis.trial_jobs import Build
from treadle.errors import InputError
from treadle.settings.run import Settings

_FIGURES = (
    "parameters",
    "active_parameters",
    "steps",
    "parent_steps",
    "tokens",
    "flops",
    "peak_memory_mb",
    "fits",
    "warnings",
)


def sweep_cost(
    points: Sequence[SweepPoint], plan: Callable[[Settings], dict[str, Any]], build: Build
) -> dict[str, Any]:
    """What `treadle sweep --dry-run --json` prints. The totals leave out the runs that have finished."""
    runs: list[dict[str, Any]] = []
    for point in points:
        try:
            planned = plan(sized_to_budget(point, build))
        except InputError as error:
            raise type(error)(f"{point.name}: {error}") from error
        folder = point.settings.run_folder
        status = LoggedRun(folder, point.name).status if is_run(folder) else "new"
        runs.append({"name": point.name, "status": status} | {key: planned[key] for key in _FIGURES})
    left = [run for run in runs if run["status"] != "done"]
    tokens = sum(round(share_to_train(run) * run["tokens"]) for run in left)
    flops = sum(share_to_train(run) * run["flops"] for run in left)
    return {"runs": runs, "tokens": tokens, "flops": flops}


def cost_text(cost: Mapping[str, Any]) -> str:
    table = [["run", "parameters", "steps", "tokens", "FLOPs", "memory", "status"]]
    warnings = []
    for run in cost["runs"]:
        memory = in_bytes(run["peak_memory_mb"] * 2**20)
        if not run["fits"]:
            memory += " (does not fit)"
        counts = [f"{run[key]:,.0f}" for key in ("parameters", "steps", "tokens")]
        table.append([run["name"], *counts, f"{run['flops']:.2e}", memory, run["status"]])
        warnings += run["warnings"]
    left = sum(run["status"] != "done" for run in cost["runs"])
    total = f"To train: {counted(left, 'run')}, {cost['tokens']:,.0f} tokens, {cost['flops']:.2e} FLOPs."
    return "\n".join([aligned(table), "", total, *dict.fromkeys(warnings)])
