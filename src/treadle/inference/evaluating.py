"""`eval` on tasks: the figures of each and of all together, and each record's answer in a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import notice
from treadle.inference.progress import with_progress
from treadle.inference.result_files import write_results
from treadle.inference.rows import Scored
from treadle.inference.tasks import Runtime, Task, summarize
from treadle.redaction import values_without_secrets


def evaluate_tasks(tasks: Sequence[Task], runtime: Runtime, out: str | Path | None) -> dict[str, Any]:
    """If a reward function failed, `reward_errors` counts the records that are left out for that."""
    figures: dict[str, list[dict[str, float]]] = {task.name: [] for task in tasks}
    reward_errors = []

    def rows() -> Iterator[Scored]:
        for task in tasks:
            for outcome in with_progress(task.outcomes(runtime), f"records of {task.name}", len(task.records)):
                figures[task.name].append(outcome.figures)
                if outcome.reward_failed:
                    reward_errors.append(str(outcome.error))
                notes = values_without_secrets({"place": outcome.record.place, "error": outcome.error})
                results = {"place": notes["place"], **outcome.details, **outcome.figures, "error": notes["error"]}
                yield outcome.record.raw or {}, results

    if out is None:
        for _ in rows():
            pass
    else:
        write_results(out, rows(), inputs=list({record.path for task in tasks for record in task.records}))

    result = summarize(item for items in figures.values() for item in items)
    result["sources"] = {name: summarize(items) for name, items in figures.items()}
    if result.get("finished", 1) < 1:
        notice(
            f"{1 - result['finished']:.0%} of the answers were cut off before their end, which may lower their "
            "reward. A higher --max-tokens gives them more room."
        )
    if reward_errors:
        notice(reward_errors[0])
        result["reward_errors"] = len(reward_errors)
    return result
