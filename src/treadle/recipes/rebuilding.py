"""Building a run's job again from its folder, as `treadle eval RUN` does to evaluate on the run's held-out data."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.batch import Batch
from treadle.data.read.datasets import sources_to_evaluate
from treadle.data.read.sources import cache_key
from treadle.data.read.split_names import splits_overlap
from treadle.errors import InputError, SettingsError
from treadle.inference.base import make_ready
from treadle.job import Job
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.objectives.tags import summarize_sets
from treadle.parallel.layout import Layout
from treadle.recipes import building, registry
from treadle.recipes.load_settings import load_settings
from treadle.recipes.shared.splitting import find_data_again
from treadle.run.config_file import CONFIG
from treadle.run.finding import Which, find_model
from treadle.run.own_code import with_code_fingerprint
from treadle.run.record import RECORD, definition, differences, learned_tokenizer, read_record
from treadle.settings.compute import Compute
from treadle.settings.layout import LayoutSettings
from treadle.settings.run import Settings
from treadle.settings.values import changed

_FOR_TASKS = {"reward", "reward_weights", "max_tokens", "samples", "best"}


def evaluate_run(
    name: str | Path, weights: Which | None, loops: int | None, compute: Compute, trust_remote_code: bool
) -> dict[str, Any]:
    """`name` is a run folder, its model/ or one of its checkpoints."""
    run = run_of(name)
    if run is None:
        raise SettingsError(f"{name} is not part of a run folder, so it has no held-out data. Give some with --data.")
    files = find_model(name, LoadOptions(trust_remote_code=trust_remote_code), weights)
    job = build_again(run, compute, trust_remote_code, "held-out data", " To evaluate on other data, give --data.")
    if not job.evaluations:
        raise SettingsError(f"{run} held no data out. Give some with --data.")
    if loops is not None and not job.model.looped:
        raise SettingsError("--loops is for looped models, and this is not one. Leave it out.")
    return _evaluate(job, files, loops, compute)


def trained_on(name: str | Path, patterns: Sequence[str], **options: Any) -> list[str]:
    """The names of those sources that hold a file that this model's run trained on. `options` choose their splits."""
    run = run_of(name)
    if run is None:
        return []
    try:
        training_sources = find_data_again(load_settings(run / CONFIG)).train.values()
        trained = {cache_key([file]): source.split for source in training_sources for file in source.files}
    except InputError:  # they are no longer there
        return []
    with redirect_stderr(io.StringIO()):  # the evaluation has said which splits it took
        sources = sources_to_evaluate(changed(Settings(), {"data": patterns, **options}))
    names = []
    for source in sources:
        shared_files = trained.keys() & {cache_key([file]) for file in source.files}
        if any(splits_overlap(trained[key], source.split) for key in shared_files):
            names.append(source.name)
    return names


def run_of(name: str | Path) -> Path | None:
    """The run folder that a model belongs to, if any."""
    path = Path(name).expanduser().absolute()
    candidates = [path]
    if path.name == "model":
        candidates.append(path.parent)
    if path.parent.name == "checkpoints":
        candidates.append(path.parent.parent)
    for folder in candidates:
        if (folder / RECORD).is_file():
            return folder
    return None


def build_again(run: Path, compute: Compute, trust_remote_code: bool, wanted: str, advice: str = "") -> Job:
    """The run's job, for one process. It is refused unless it is still the job that was trained.

    `wanted` and `advice` are for that message: what the caller needs of the job, and another way to get it.
    """
    record = read_record(run / RECORD)
    try:
        settings = load_settings(run / CONFIG, {**compute.as_settings(), "trust_remote_code": trust_remote_code})
        settings = replace(settings, ranks=1, layout=LayoutSettings(), micro_rows=None)
        settings = replace(settings, tokenizer=settings.tokenizer or learned_tokenizer(record))
        # Tasks are not evaluated here, and building them would run the reward files that the folder names.
        settings = replace(settings, task=(), given=settings.given - _FOR_TASKS)
        if not registry.recipe_of(settings).needs_data and "data" not in record.get("given", ()):
            settings = replace(settings, data=())  # the recipe brings its own, and the cache may have been cleared
        job = building.build(settings)
    except InputError as error:
        raise InputError(
            f"The {wanted} of {run} cannot be rebuilt: {error}\n"
            f"If a file has moved, correct its path in {run / CONFIG}.{advice}"
        ) from error
    trained = {key: value for key, value in record["definition"].items() if not key.startswith("task/")}
    changes = differences(trained, definition(with_code_fingerprint(job)))
    if changes:
        listed = "\n".join(changes)
        raise InputError(
            f"The {wanted} of {run} cannot be rebuilt, because the run was trained with other inputs:\n{listed}\n"
            f"Restore them.{advice}"
        )
    return job


def _evaluate(job: Job, files: ModelFiles, loops: int | None, compute: Compute) -> dict[str, Any]:
    evaluation = job.evaluations[0]
    step = files.inference_defaults.get("step", job.steps)

    def adjust(batch: Batch) -> Batch:
        if evaluation.adjust is not None:
            batch = evaluation.adjust(batch, step)
        return batch if loops is None else replace(batch, loops=loops)

    _, kernels = make_ready(files, compute)  # first, as the layout counts the bytes of the weights
    layout = Layout(job.settings, files.model, job.objective, training=False)
    layout.execution.kernels = kernels
    if job.prepare is not None:
        job.prepare.start(job, layout)
    for frozen in job.frozen.values():
        layout.place_frozen(frozen.model, frozen.weights)
    sums = {name: job.measure(layout, rows, adjust) for name, rows in evaluation.sets.items()}
    return summarize_sets(job.objective, sums, evaluation.tags)
