"""Refusing a job whose settings were replaced after it was built. The run would record them, and not follow them."""

from typing import Any
from weakref import WeakKeyDictionary

from treadle.errors import SettingsError
from treadle.job import Job
from treadle.optim.schedule import resolve_schedule
from treadle.settings.values import flatten

_READ_WHILE_TRAINING = {"ema", "keep_best", "patience", "best"}
"""Of the settings that define a run, those that no part of a job has a copy of."""
_READ_WHILE_BUILDING = {"data", "eval_data", "tokenizer", "eval_rows", "mixture.sources", "mixture.tags"}
"""Of the others, those that a part has."""

_built_with: WeakKeyDictionary[object, dict[str, Any]] = WeakKeyDictionary()
"""The settings from which each part was made. One that the caller has replaced is not here."""


def remember_settings(job: Job) -> Job:
    for part in (job.model, job.stream, *_evaluation_sets(job)):
        _built_with[part] = flatten(job.settings)
    return job


def refuse_ignored_settings(job: Job) -> None:
    settings, optimizer = job.settings, job.optimizer
    in_use = {"steps": optimizer.steps} | flatten(optimizer.settings, "optim.")
    in_use |= flatten(optimizer.schedule, "schedule.")
    stated = flatten(settings)
    if settings.steps == optimizer.steps:
        stated |= flatten(resolve_schedule(settings.schedule, settings.steps), "schedule.")
    for key, value in in_use.items():
        if stated[key] != value:
            raise _refusal(key, stated[key], f"its optimizer has {value!r}")

    for key, value in stated.items():
        is_built_in = settings.defines_run(key) or key in _READ_WHILE_BUILDING
        if key in in_use or key in _READ_WHILE_TRAINING or not is_built_in:
            continue
        for part in _parts_that_follow(key, job):
            before = _built_with.get(part, {}).get(key, value)
            if before != value:
                raise _refusal(key, value, f"it was built with {before!r}")


def _parts_that_follow(key: str, job: Job) -> list[object]:
    if key.startswith(("model.", "adapter.")) or key == "init":
        return [job.model]
    if key in ("eval_data", "eval_rows", "mixture.tags"):
        return _evaluation_sets(job)[:1]
    return [job.stream]


def _evaluation_sets(job: Job) -> list[object]:
    return [rows for evaluation in job.evaluations for rows in evaluation.sets.values()]


def _refusal(key: str, value: object, fact: str) -> SettingsError:
    return SettingsError(
        f"job.settings has {key} = {value!r}, but {fact}, so the run would record what it does not do. "
        f"Give {key} to treadle.build instead."
    )
