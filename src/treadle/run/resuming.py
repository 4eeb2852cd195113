"""A run under way keeps its own settings wherever the command is silent, so a new default never changes it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from treadle.errors import SettingsError, notice
from treadle.job import Job
from treadle.redaction import BLANK
from treadle.run.best import keeps_best
from treadle.run.config_file import CONFIG, read_config
from treadle.run.record import BY_CONTENT, RECORD, learned_tokenizer, read_record
from treadle.settings.override import alternatives_of, override
from treadle.settings.recipe_file import RECIPE_FILE, recipe_file_of
from treadle.settings.run import Settings
from treadle.settings.values import checked, flag, flatten

S = TypeVar("S", bound=Settings)

_DATA_KEYS = {"data", "mixture.sources"}
"""Two ways to name the training data. A run stores the first."""


def with_run_settings(settings: S) -> S:
    """The settings with which to go on in `settings.run_folder`. If no run lies there, they stay as they are."""
    folder = settings.run_folder
    if not (folder / RECORD).is_file():
        return settings
    record = read_record(folder / RECORD)
    if _is_another_run(settings, record["definition"]):
        return settings  # the run folder will refuse it, and show the difference
    chosen_before = set(record.get("given", ()))

    kept = {}
    for key, value in _stored_values(settings, record).items():
        command_says = settings.given & set(alternatives_of(key))
        if not command_says and BLANK not in json.dumps(value):
            kept[key] = value
    if settings.given & _DATA_KEYS or not chosen_before & _DATA_KEYS:  # in the second case, the recipe brings its own
        kept.pop("data", None)

    left_out = [flag(key) for key in kept if key in chosen_before]
    if left_out:
        notice(f"{folder} holds a run, which keeps its own {', '.join(left_out)}.")
    resumed = override(settings, kept)
    if "reward" in kept:  # it may name code, which the command has not asked for
        resumed = replace(resumed, from_run=resumed.from_run | {"reward"})
    if resumed.init is None:
        return resumed
    # The architecture is that of --init, but for what was asked for.
    inherited = {key for key in kept if key.startswith("model.") and key not in chosen_before}
    return replace(resumed, given=resumed.given - inherited)


def check_evaluation_unchanged(job: Job, folder: Path) -> None:
    """A run that keeps its best step compares new figures with stored ones, so both must be measured alike."""
    if not keeps_best(job) or not (folder / CONFIG).is_file():
        return
    stored = checked(job.settings, read_config(folder / CONFIG))
    for key in ("eval_rows", "eval_weights"):
        before, now = stored.get(key), getattr(job.settings, key)
        if key in job.settings.given and before != now:
            raise SettingsError(
                f"{folder} chooses its best step with {flag(key)} {before}, and figures with {now} could not be "
                f"compared with those. Leave out {flag(key)}, or give another --out."
            )


def _is_another_run(settings: Settings, definition: dict[str, Any]) -> bool:
    """Whether the command asks for another recipe, or changes a setting within a section such as optim.

    The stored settings are then not filled in, as one optimizer's make no sense under another.
    """
    if definition.get("recipe") != settings.recipe:
        return True
    file = recipe_file_of(settings)
    if definition.get(RECIPE_FILE + BY_CONTENT) != (None if file is None else file.fingerprint):
        return True
    values = json.loads(json.dumps(flatten(settings)))
    for key in settings.given:
        if "." in key and definition.get(key) not in (None, values[key]):
            return True
    return False


def _stored_values(settings: Settings, record: dict[str, Any]) -> dict[str, Any]:
    known = flatten(settings)
    values = {key: value for key, value in record["definition"].items() if key in known and key != "recipe"}
    config = settings.run_folder / CONFIG
    if config.is_file():
        for key, value in checked(settings, read_config(config)).items():
            if key in settings.KEPT_ON_RESUME:
                values[key] = value
    if not values.get("tokenizer") and learned_tokenizer(record):
        values["tokenizer"] = learned_tokenizer(record)
    return values
