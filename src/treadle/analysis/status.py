"""How a run stands, from its folder alone. It reads only the end of the metrics, and needs no torch."""

import re
import statistics
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from treadle.analysis.formatting import aligned
from treadle.analysis.runs import LoggedRun
from treadle.errors import InputError, notice
from treadle.run.log import LOG, read_log
from treadle.run.metrics import last_metrics
from treadle.storage.remote import exists, get_json, locate_folder, names_in
from treadle.terminal import escaped

RECENT_LINES = 50
SHOWN_NOTICES = 20


def run_status(run: LoggedRun) -> dict[str, Any]:
    lines = [line for line in last_metrics(run.path) if "loss" in line][-RECENT_LINES:]
    last = lines[-1] if lines else {}
    saved = _saved_progress(run)
    steps = run.record["definition"].get("steps")
    step = run.summary.get("steps", max(last.get("step", 0), saved.get("step", 0)))
    messages = [entry for entry in read_log(run.path) if entry.kind in ("notice", "error")]
    return {
        "run": str(run.path),
        "name": run.name,
        "status": run.status,
        "step": step,
        "steps": steps,
        "saved_step": saved.get("step"),
        "best_step": run.summary.get("best_step", saved.get("best_step")),
        "loss": last.get("loss"),
        "seconds_left": 0.0 if run.status == "done" else _seconds_for(steps - step, lines),
        "parent": run.record.get("parent"),
        "notices": list(dict.fromkeys(entry.text for entry in messages)),  # each start repeats some
    }


def _saved_progress(run: LoggedRun) -> dict[str, Any]:
    """That of the newest checkpoint."""
    try:
        folder = locate_folder(run.record.get("checkpoints") or run.path / "checkpoints")
        names = [name for name in names_in(folder) if re.fullmatch(r"step-\d+", name)]
        for name in sorted(names, key=lambda name: int(name.removeprefix("step-")), reverse=True):
            if exists(folder / name / "manifest.json"):
                return get_json(folder / name / "progress.json")
    except (OSError, InputError) as error:
        notice(f"The checkpoints of {run.path} cannot be read: {error}")
    return {}


def _seconds_for(steps: int, lines: Sequence[Mapping[str, Any]]) -> float | None:
    """At the pace of the latest steps. The median passes over a start, an evaluation or a save."""
    durations = [line["step_seconds"] for line in lines if line.get("step_seconds")]
    return steps * statistics.median(durations) if durations else None


def status_text(statuses: Sequence[Mapping[str, Any]]) -> str:
    table = [["run", "status", "step", "saved", "best", "loss", "time left"]]
    table += [_cells(status) for status in statuses]
    parts = [aligned(table)]
    for status in statuses:
        notices = status["notices"]
        if notices:
            lines = [f"{status['name']}:"]
            if len(notices) > SHOWN_NOTICES:
                lines.append(f"({len(notices) - SHOWN_NOTICES:,} earlier notices are in {status['run']}/{LOG}.)")
            lines += notices[-SHOWN_NOTICES:]
            parts.append("\n".join(lines).replace("\n", "\n  "))
    return escaped("\n\n".join(parts))


def _cells(status: Mapping[str, Any]) -> list[str]:
    def cell(key: str, form: str) -> str:
        return "-" if status[key] is None else form.format(status[key])

    time_left = "-"
    if status["seconds_left"]:
        time_left = str(timedelta(seconds=round(status["seconds_left"])))
    step = f"{status['step']:,}/{status['steps']:,}"
    figures = [cell("saved_step", "{:,}"), cell("best_step", "{:,}"), cell("loss", "{:.4f}")]
    return [status["name"], status["status"], step, *figures, time_left]
