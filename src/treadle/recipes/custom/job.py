"""Jobs that the user's code has put together."""

import os
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from treadle.errors import InputError, SettingsError, notice
from treadle.job import Job
from treadle.models import changed
from treadle.models.base import Model
from treadle.models.counting import CountedFlops
from treadle.models.folder import LoadOptions
from treadle.models.registry import open_model
from treadle.models.weights import model_tensors
from treadle.recipes.custom.ignored_settings import refuse_ignored_settings, remember_settings
from treadle.seeds import derive
from treadle.settings.recipe_file import NOT_THE_FILES, RECIPE_FILE, blaming, recipe_file_of
from treadle.settings.run import Settings
from treadle.settings.values import flag, flatten

Build = Callable[[Settings], Job]


@dataclass
class BuildCall:
    """One call of a recipe file's `build`, and what its `treadle.build(settings)` gave."""

    settings: Settings
    build_stock: Build
    structure: list[Any] | None = None
    description: changed.Description = field(default_factory=dict)

    def origin(self, stored_settings: Mapping[str, Any]) -> changed.Origin:
        file = recipe_file_of(self.settings)
        assert file is not None
        return changed.Origin(file.text, stored_settings, self.description)


_call: ContextVar[BuildCall | None] = ContextVar("call", default=None)
_as_built: WeakKeyDictionary[Model, list[Any]] = WeakKeyDictionary()
"""The structure of each model that `treadle.build` has handed to a program."""


def build_own(settings: Settings, build_stock: Build) -> Job:
    """The job of the settings' recipe file."""
    file = recipe_file_of(settings)
    assert file is not None
    call = BuildCall(settings, build_stock)
    job = call_build(call)
    if recipe_file_of(job.settings) is not file:
        raise SettingsError(f"{file.path}: build returns a job of other settings. Start from treadle.build(settings).")
    refuse_ignored_settings(job)
    job = replace(job, fingerprints={**job.fingerprints, RECIPE_FILE: file.fingerprint})
    if changed.structure(job.model) == call.structure and not changed.has_patched_class(job.model):
        return _without_unused_weights(job)  # the model is as it was, and is saved as that
    return _with_changed_model(job, call.origin(_without_paths(job.settings)), original_model(call.description))


def is_inside_build(settings: Settings) -> bool:
    """Whether these settings come to `treadle.build` from their own recipe file."""
    call = _call.get()
    return call is not None and recipe_file_of(settings) is recipe_file_of(call.settings)


def stock_job(settings: Settings) -> Job:
    """What `treadle.build(settings)` gives inside a recipe file: the job of its RECIPE."""
    call = _call.get()
    assert call is not None
    _check_choices_kept(call.settings, settings)
    try:
        job = remember_settings(call.build_stock(settings))
    except Exception as error:
        error.add_note(NOT_THE_FILES)
        raise
    call.structure = changed.structure(job.model)
    call.description = changed.describe(job.model)
    _seed(settings)  # what the recipe drew may depend on its cache
    return job


def call_build(call: BuildCall) -> Job:
    file = recipe_file_of(call.settings)
    assert file is not None
    token = _call.set(call)
    try:
        with torch.random.fork_rng(devices=[]), blaming(file.path):
            _seed(call.settings)
            job = file.build(call.settings)
    finally:
        _call.reset(token)
    if not isinstance(job, Job):
        raise SettingsError(f"{file.path}: build returns {type(job).__name__}, not a job. End it with `return job`.")
    if not isinstance(job.model, Model):
        raise SettingsError(f"{file.path}: the job's model must derive from treadle.Model.")
    return job


def _seed(settings: Settings) -> None:
    """Plain torch layers draw their first values as they are made. So they too follow --seed, on every rank."""
    torch.default_generator.manual_seed(derive(settings.seed, "recipe file"))


def _check_choices_kept(given: Settings, used: Settings) -> None:
    before, after = flatten(given), flatten(used)
    for key in sorted(given.given):
        if before[key] is not None and before[key] != after[key]:
            raise SettingsError(
                f"{flag(key)} is {before[key]}, but the recipe file's build changes it to {after[key]}. "
                "To change a default, declare it in the file's Settings class."
            )


def _without_paths(settings: Settings) -> dict[str, Any]:
    """The settings that a model folder keeps. It may be published, so it names nothing on this machine."""
    kept = {}
    for key, value in flatten(settings).items():
        is_path = isinstance(value, str) and (os.path.isabs(value) or "://" in value)
        if settings.defines_run(key) and key not in ("recipe", "init") and not is_path:
            kept[key] = value
    return kept


def hand_over(job: Job) -> Job:
    """Remember the model as it is, before a program gets the job."""
    _as_built[job.model] = changed.structure(job.model)
    return job


def from_program(job: Job) -> Job:
    """A job that a Python program gives to `train` or `check`, marked as such, and its model too if that changed."""
    job = replace(job, program=Path(sys.argv[0]).name or "python")
    model = job.model
    if not changed.has_known_architecture(model) or changed.is_users_own(model, "write"):
        return job  # it is saved under no name, or as the program says
    now = changed.structure(model)
    is_patched = changed.has_patched_class(model)
    if _as_built.get(model) == now and not is_patched:
        return job
    original = original_model(_description_of_architecture(model))
    # One that the program made itself, such as a Decoder of other sizes, is what its folder would say it is.
    if original is not None and changed.structure(original) == now and not is_patched:
        return job
    return _with_changed_model(job, changed.Origin(), original)


def _description_of_architecture(model: Model) -> changed.Description:
    try:
        return changed.describe(model)
    except AttributeError:  # a subclass that does without its parent's config
        return {}


def original_model(description: changed.Description) -> Model | None:
    if not description:
        return None
    with changed.as_folder(description) as folder:
        try:
            # Any code in it has already run in this process.
            return open_model(folder, LoadOptions(trust_remote_code=True, weights_follow=True)).model
        except InputError:
            return None


def _with_changed_model(job: Job, origin: changed.Origin, original: Model | None) -> Job:
    changed.mark_changed(job.model, origin, None if original is None else CountedFlops(job.model, original))
    return _without_unused_weights(job)


def _without_unused_weights(job: Job) -> Job:
    tensors = model_tensors(job.model)
    unused = [name for name in job.weights if name not in tensors]
    if unused:
        notice(f"The model has no place for {len(unused)} of the starting weights, such as {unused[0]}.")
    return replace(job, weights={name: read for name, read in job.weights.items() if name in tensors})
