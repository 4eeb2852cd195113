"""What the commands do, as functions."""

import functools
import gc
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle import collectives, loop
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError, notice
from treadle.inference.base import LoadedModel
from treadle.inference.decoder import LoadedDecoder
from treadle.job import Job
from treadle.models.changed import needs_its_program
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.ops import device as devices
from treadle.ops.cpu.allocator import tuning_allowed
from treadle.parallel import launch
from treadle.parallel.choose import check_job
from treadle.recipes import building, registry
from treadle.recipes.custom import job as custom_job
from treadle.recipes.custom.ignored_settings import refuse_ignored_settings, remember_settings
from treadle.recipes.load_settings import load_settings
from treadle.recipes.rebuilding import evaluate_run
from treadle.run import log
from treadle.run.exporting import check_export, write_export
from treadle.run.finding import Which, find_model, refuse_unfinished
from treadle.run.folder import RunFolder
from treadle.run.gguf_exporting import check_gguf_options, is_gguf, write_gguf
from treadle.run.loggers import check_loggers
from treadle.run.record import SUMMARY, read_summary
from treadle.run.resuming import with_run_settings
from treadle.run.shipping import unsaved_model
from treadle.run.spikes import check_named_steps
from treadle.settings.compute import Compute
from treadle.settings.override import override
from treadle.settings.recipe_file import recipe_file_of
from treadle.settings.run import Settings
from treadle.settings.values import changed
from treadle.storage.files import check_is_utf8, write_json
from treadle.storage.outputs import local_output
from treadle.storage.pushing import push


@log.recording()
def train(recipe: str | Path | Settings | Job, **changes: Any) -> dict[str, Any]:
    """Start or resume a run, and return its summary.

    `recipe` is a name, a config file, a recipe file, a settings object, or a job of your own parts. `changes`
    are settings: train("quick", data="book.txt", optim={"lr": 0.01}).
    """
    job = None
    if isinstance(recipe, Job):
        if changes or launch.needs_launcher(recipe.settings):
            raise SettingsError("A job takes its settings from job.settings, and its ranks from torchrun.")
        job = custom_job.from_program(recipe)
        refuse_ignored_settings(job)
        settings: Settings = job.settings
    else:
        settings = building.with_parent(load_settings(recipe, changes))
        if settings.save:
            settings = with_run_settings(settings)
        _require_data(settings)
    check_loggers(settings)
    if settings.save or launch.has_launcher():  # under --no-save, the launcher gives its ranks a scratch folder
        return _train(settings, job)
    with tempfile.TemporaryDirectory() as scratch:  # for the metrics and the summary
        return _train(override(settings, {"out": scratch}), job)


def build(recipe: str | Path | Settings, **changes: Any) -> Job:
    """A recipe's job, to be changed with dataclasses.replace and given to `train`. It allocates no weights.

    If `out` names a run under way, the job has that run's settings wherever `changes` are silent.
    """
    settings = load_settings(recipe, changes)
    if custom_job.is_inside_build(settings):
        return custom_job.stock_job(settings)
    settings = building.with_parent(settings)
    if settings.out is not None and settings.save:
        settings = with_run_settings(settings)
    _require_data(settings)
    if settings.minutes is not None:
        raise SettingsError("--minutes times a recipe as it stands. Give a job its length in steps, epochs or tokens.")
    return custom_job.hand_over(remember_settings(building.build(settings)))


def _require_data(settings: Settings) -> None:
    if registry.recipe_of(settings).needs_data and not settings.has_data:
        raise SettingsError(f"{settings.recipe} needs data to train on. Give files or folders with --data.")


@tuning_allowed()
def _train(settings: Settings, job: Job | None) -> dict[str, Any]:
    out = settings.run_folder
    if settings.minutes is not None:
        from treadle.analysis.minutes import choose_length

        settings = choose_length(settings, out, building.build)
    # Ranks join after reading the data, so that none waits in a collective while another fills the cache.
    if job is None:
        job = building.build(settings)
    check_named_steps(job)
    if launch.needs_launcher(settings):
        return _train_on_ranks(settings, job)

    launch.join(settings)
    summary = loop.train(job, out)
    epilogue = job.epilogue
    can_reopen = settings.save and not needs_its_program(job.model)
    unsaved = None if can_reopen or epilogue is None else unsaved_model(job, summary)
    del job  # the epilogue loads the model anew, and should find the memory free
    is_first_rank = collectives.rank() == 0
    launch.leave()
    needs_epilogue = summary["status"] == "done" and "epilogue" not in summary
    if is_first_rank and epilogue is not None and needs_epilogue:
        trusted = settings.trust_remote_code or recipe_file_of(settings) is not None
        files = _find(out, None, None, trusted) if can_reopen else unsaved
        _add_epilogue(summary, epilogue, files, settings)
    return summary


def _add_epilogue(
    summary: dict[str, Any],
    epilogue: Callable[[LoadedModel], dict[str, Any]],
    files: ModelFiles | None,
    settings: Settings,
) -> None:
    """Run the job's last work on the finished model, such as drawing a sample, and keep the result in the summary."""
    if files is None:
        notice("There are no samples, as the weights that were judged cannot be opened again.")
        return
    try:
        summary["epilogue"] = epilogue(_loaded_after_training(files, settings))
    except devices.OutOfMemory as error:  # a sharded model may not fit on one device at all
        notice(f"The run is done, but has no samples. {error} `treadle sample` takes these flags.")
        summary["epilogue"] = {}
    write_json(settings.run_folder / SUMMARY, summary)


def _loaded_after_training(files: ModelFiles, settings: Settings) -> LoadedModel:
    gc.collect()  # the trainer's parts refer to each other, and still hold the device's memory
    on_accelerator = devices.is_accelerator(devices.find(settings.device))
    precision = settings.precision if on_accelerator else None  # a CPU evaluates in fp32
    return _loaded(files, Compute(device=settings.device, precision=precision))


def _train_on_ranks(settings: Settings, job: Job) -> dict[str, Any]:
    # Whatever can be refused is refused here: once, and before any process starts.
    check_job(job)
    folder = RunFolder(settings.run_folder, job)
    folder.check()
    folder.check_free()
    log.write_to(folder.path, with_earlier=False)
    launch.launch(settings, "train")
    return read_summary(folder.path)


def check(recipe: str | Path | Settings | Callable[[], Job], **changes: Any) -> list[dict[str, Any]]:
    """Compare each fast path with its slow twin. `recipe` is as for `train`, or a function that builds a fresh job."""
    from treadle import checks

    if not callable(recipe):
        settings = building.with_parent(load_settings(recipe, changes))
        _require_data(settings)
        if settings.minutes is not None:  # no twin depends on the length
            settings = override(settings, {"steps": 100})
        return checks.run(functools.partial(building.build, settings))
    if changes:
        raise SettingsError("A job takes its settings from job.settings.")
    return checks.run(lambda: custom_job.from_program(recipe()), launchable=False)


def load(
    model: str | Path,
    *,
    weights: Which | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    attention: str = "auto",
    compile: bool = False,
    quantize: str | None = None,
    trust_remote_code: bool = False,
) -> LoadedModel:
    """Open a run folder, a checkpoint, a model folder or a Hub model, to generate, score or evaluate with it."""
    compute = _compute(device=device, precision=precision, attention=attention, compile=compile, quantize=quantize)
    return _loaded(_find(model, weights, tokenizer, trust_remote_code), compute)


def _compute(**values: Any) -> Compute:
    return changed(Compute(), values)


def _loaded(files: ModelFiles, compute: Compute) -> LoadedModel:
    recipe = registry.RECIPES.get(files.model.task)
    if recipe is not None and recipe.load is not None:
        return recipe.load(files, compute)
    return LoadedDecoder(files, compute)


def evaluate(
    run: str | Path,
    *,
    weights: Which | None = None,
    loops: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    attention: str = "auto",
    compile: bool = False,
    quantize: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Evaluate a run's model on its own held-out data, with its own objective. For other data, `load` the model."""
    compute = _compute(device=device, precision=precision, attention=attention, compile=compile, quantize=quantize)
    return evaluate_run(run, weights, loops, compute, trust_remote_code)


def export(
    model: str | Path,
    out: str | Path,
    *,
    weights: Which | None = None,
    dtype: str | None = None,
    merge: bool = True,
    bundle: bool = False,
    tokenizer: str | None = None,
    push_to: str | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Write a model folder, or a GGUF file if `out` ends in .gguf, a tensor at a time."""
    out = local_output(out).resolve()
    check_is_utf8(out)
    if weights is None:
        refuse_unfinished(model)
    if is_gguf(out):
        check_gguf_options(dtype, merge, bundle, push_to)
    else:
        check_export(model, out, dtype)
    files = _find(model, weights, tokenizer, trust_remote_code)
    if not files.weights and any(parameter.is_meta for parameter in files.model.parameters()):
        raise InputError(f"{model} has a configuration but no weights. Train it first, with --init.")
    if is_gguf(out):
        write_gguf(model, files, out, dtype)
        return
    write_export(model, files, out, dtype, merge, bundle, weights)
    if push_to:
        push(out, push_to)


def _find(model: str | Path, weights: Which | None, tokenizer: str | None, trust_remote_code: bool) -> ModelFiles:
    files = find_model(model, LoadOptions(trust_remote_code=trust_remote_code), weights)
    if tokenizer:
        return replace(files, tokenizer=Tokenizer.named(tokenizer, files.model.vocab_size))
    return files
