"""Opening the folder of a model that a recipe file changed."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.data.stream import BatchSizes, CyclingStream
from treadle.data.windows import RandomRows
from treadle.errors import InputError, SettingsError
from treadle.job import Job
from treadle.models import changed
from treadle.models.base import Model
from treadle.models.counting import CountedFlops
from treadle.models.folder import LoadOptions, read_tokenizer
from treadle.models.registry import open_model
from treadle.models.weights import LazyStateDict, read_weights
from treadle.objectives.tokens import TokenObjective
from treadle.optim.optimizer import Optimizer
from treadle.recipes.custom.job import BuildCall, call_build, original_model
from treadle.recipes.custom.recipe_file import load_recipe_file
from treadle.settings.override import override
from treadle.settings.run import Settings, resolved
from treadle.settings.values import flag


def build_again(path: Path, config: Mapping[str, Any], options: LoadOptions) -> tuple[Model, LazyStateDict]:
    """Runs a model folder's recipe file. Its `treadle.build` gives the original model, and reads no data."""
    folder = path.parent
    if options.changes and not config.get("original"):
        key = flag(f"model.{next(iter(options.changes))}")
        raise SettingsError(f"{key} cannot change {folder}, whose model is built by its own code. Leave it out.")
    stored = config["recipe_settings"]
    settings = override(load_recipe_file(path), stored)
    original = None
    if config.get("original"):
        with changed.as_folder(config["original"]) as description:
            original = open_model(description, replace(options, weights_follow=True))

    def build_stock(settings: Settings) -> Job:
        if original is None:
            raise InputError(f"{folder / 'config.json'} does not describe the original model. Restore that file.")
        return _job_without_data(settings, original.model, folder)

    call = BuildCall(settings, build_stock)
    model = call_build(call).model
    unchanged = original_model(call.description)
    changed.mark_changed(model, call.origin(stored), None if unchanged is None else CountedFlops(model, unchanged))

    weights: LazyStateDict = {}
    if original is not None:  # the frozen base of an adapter
        weights = {name: read for name, read in original.weights.items() if name in model.borrowed()}
    if options.weights_follow:
        return model, weights
    return model, weights | read_weights(folder)


def _job_without_data(settings: Settings, model: Model, folder: Path) -> Job:
    """Only its model is used. The other parts are there for the file's `build` to wrap or replace."""
    complete = resolved(settings)
    tokenizer = read_tokenizer(folder)
    rows = RandomRows(model.vocab_size, complete.seq_len)
    return Job(
        settings=complete,
        model=model,
        objective=TokenObjective(None if tokenizer is None else tokenizer.byte_lengths),
        stream=CyclingStream(rows, BatchSizes(complete.batch_rows), lambda places: places),
        optimizer=Optimizer(settings.optim, settings.schedule, complete.steps),
        tokenizer=tokenizer,
    )
