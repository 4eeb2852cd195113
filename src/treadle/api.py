"""What the commands do, as functions."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from treadle import collectives, loop
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError
from treadle.inference.base import LoadedModel
from treadle.inference.decoder import LoadedDecoder
from treadle.job import Job
from treadle.models.folder import DEFAULTS_FILE, LoadOptions, ModelFiles, write_model
from treadle.models.weights import in_dtype
from treadle.parallel import launch
from treadle.parallel.choose import check_job
from treadle.recipes import registry
from treadle.recipes.loading import load_settings
from treadle.run.finding import Which, find_model
from treadle.run.folder import RunFolder
from treadle.run.loggers import check_loggers
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.storage.cache import digest
from treadle.storage.files import read_json, write_json
from treadle.storage.hub import push

_EXPORTED = (".json", ".safetensors", ".jinja", "")


def train(recipe: str | Path | Settings | Job, **changes: Any) -> dict[str, Any]:
    """Start or resume a run, and return its summary.

    `recipe` is a name, a config file, a settings object, or a job of your own parts. `changes` are settings:
    train("quick", data="book.txt", optim={"lr": 0.01}).
    """
    if isinstance(recipe, Job):
        if changes or (launch.needs_launcher(recipe.settings)):
            raise SettingsError("A job takes its settings from job.settings, and its ranks from torchrun.")
        settings: Settings = recipe.settings
    else:
        settings = _with_data(load_settings(recipe, changes))
    check_loggers(settings)
    if settings.save:
        return _train_in(settings.run_folder, recipe, settings)
    with tempfile.TemporaryDirectory() as scratch:
        return _train_in(Path(scratch), recipe, override(settings, {"out": scratch, "save": True, "checkpoints": None}))


def build(recipe: str | Path | Settings, **changes: Any) -> Job:
    """A recipe's job, to be changed with dataclasses.replace and given to `train`. It allocates no weights."""
    settings = _with_data(load_settings(recipe, changes))
    if settings.minutes is not None:
        raise SettingsError("--minutes times a recipe as it stands. Give a job its length in steps, epochs or tokens.")
    return registry.build(settings)


def _with_data(settings: Settings) -> Settings:
    if registry.recipe_of(settings).needs_data and not settings.has_data:
        raise SettingsError(f"{settings.recipe} needs data to train on. Give files or folders with --data.")
    return settings


def _train_in(out: Path, recipe: object, settings: Settings) -> dict[str, Any]:
    if settings.minutes is not None:
        from treadle.analysis.minutes import choose_length

        settings = choose_length(settings, out, registry.build)
    # Ranks join after reading the data, so that none waits in a collective while another fills the cache.
    job = recipe if isinstance(recipe, Job) else registry.build(settings)
    if launch.needs_launcher(settings):
        # Whatever can be refused is refused here: once, and before any process starts.
        check_job(job)
        RunFolder(out, job).check()
        RunFolder(out, job).check_free()
        launch.launch(settings, "train")
        return read_json(out / "summary.json") if (out / "summary.json").exists() else {"status": "interrupted"}
    launch.join(settings)
    summary, epilogue = loop.train(job, out), job.epilogue
    del job  # the epilogue loads the model anew, and should find the memory free
    first = collectives.rank() == 0
    launch.leave()
    if epilogue is not None and summary["status"] == "done" and "epilogue" not in summary and first:
        loaded = load(out, device=settings.device, trust_remote_code=settings.trust_remote_code)
        summary["epilogue"] = epilogue(loaded)
        write_json(out / "summary.json", summary)
    return summary


def check(recipe: str | Path | Settings | Callable[[], Job], **changes: Any) -> list[dict[str, Any]]:
    """Compare each fast path with its slow twin. `recipe` is as for `train`, or a function that builds a fresh job."""
    from treadle import checks

    if not callable(recipe):
        settings = _with_data(load_settings(recipe, changes))
        if settings.minutes is not None:  # no twin depends on the length
            settings = override(settings, {"steps": 100})
        return checks.run(functools.partial(registry.build, settings))
    if changes:
        raise SettingsError("A job takes its settings from job.settings.")
    return checks.run(recipe, launchable=False)


def load(
    model: str | Path,
    *,
    weights: Which | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> LoadedModel:
    """Open a run folder, a checkpoint, a model folder or a Hub model, to generate, score or evaluate with it."""
    stored = _find(model, weights, tokenizer, trust_remote_code)
    recipe = registry.RECIPES.get(stored.model.task)
    if recipe is not None and recipe.load is not None:
        return recipe.load(stored, device)
    return LoadedDecoder(stored, device)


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
    """Write a model folder, a tensor at a time."""
    out, origin = Path(out).resolve(), digest(Path(model).resolve())[:16]
    if out.is_file() or (any(out.glob("*")) and not _is_export_of(origin, out)):
        raise InputError(f"{out} holds more than an earlier export of {model}. Give another --out.")
    stored = _find(model, weights, tokenizer, trust_remote_code)
    if not stored.weights and any(p.is_meta for p in stored.model.parameters()):
        raise InputError(f"{model} has a configuration but no weights. Train it first, with --init.")
    architecture, tensors = stored.model.merged(stored.weights) if merge else (stored.model, stored.weights)
    architecture = architecture.bundled() if bundle else architecture
    if dtype:  # buffers, such as a router's bias, stay exact
        parameters = {name: tensors[name] for name, _ in architecture.named_parameters() if name in tensors}
        tensors = tensors | in_dtype(parameters, getattr(torch, dtype))
    write_model(
        out,
        replace(
            stored,
            model=architecture,
            weights=tensors,
            inference_defaults={**stored.inference_defaults, "export_of": origin},
        ),
    )
    if push_to:
        push(out, push_to)


def _is_export_of(origin: str, folder: Path) -> bool:
    """And nothing has been added to it since, such as a model card or a repository."""
    added = any(path.name.startswith(".") or path.suffix not in _EXPORTED for path in folder.rglob("*"))
    return (
        not added and (folder / DEFAULTS_FILE).exists() and read_json(folder / DEFAULTS_FILE).get("export_of") == origin
    )


def _find(model: str | Path, weights: Which | None, tokenizer: str | None, trust_remote_code: bool) -> ModelFiles:
    stored = find_model(model, LoadOptions(trust_remote_code=trust_remote_code), weights)
    return replace(stored, tokenizer=Tokenizer.named(tokenizer, stored.model.vocab_size)) if tokenizer else stored
