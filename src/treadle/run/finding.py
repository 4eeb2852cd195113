"""From what a user calls MODEL (a run, a checkpoint, a model folder, a .pt file or a Hub name) to its files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from treadle.errors import InputError
from treadle.models.finite import refusing_non_finite
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.models.identity import model_digest
from treadle.models.registry import open_model
from treadle.models.weights import LazyStateDict
from treadle.run.best import judged_ema
from treadle.run.checkpoint_tensors import read_shards
from treadle.run.checkpoints import MANIFEST, PROGRESS, Checkpoints, damage
from treadle.run.record import MODEL, OWNER, RECORD, read_record, read_summary
from treadle.storage.cache import cached
from treadle.storage.files import check_is_utf8
from treadle.storage.fingerprints import digest
from treadle.storage.hub import locate, without_scheme
from treadle.storage.remote import Folder, download, exists, get_json, is_bucket, locate_folder, store_errors

if TYPE_CHECKING:
    from upath import UPath

Which = Literal["last", "best", "ema"]
_IN_A_MODEL = re.compile(r"(reader/|additional_chat_templates/)?[^/]+\.(json|jinja|safetensors|txt|py)")
_MODEL_FILES = ("config.json", "adapter_config.json", "writer.json")


def find_model(name: str | Path, options: LoadOptions | None = None, which: Which | None = None) -> ModelFiles:
    """For a run, the default is its model/ if it has finished or was stopped as asked, else its newest checkpoint."""
    named = _locate(name)
    if isinstance(named, Path):
        check_is_utf8(named)
    try:
        path = _choose(name, named, which)
        if isinstance(path, Path) and not (path / MANIFEST).exists():
            files = open_model(path, options)
        else:
            files = _open_checkpoint(path, options or LoadOptions(), ema=_wants_ema(named, path, which))
    except OSError as error:
        raise InputError(f"{name} cannot be read ({error}). Check the address and your access.") from error
    return replace(files, weights=refusing_non_finite(files.model, files.weights, path))


def _locate(name: str | Path) -> Folder:
    name = without_scheme(name)
    return locate_folder(name) if is_bucket(name) else locate(name, weights=True)


def refuse_unfinished(name: str | Path) -> None:
    """Half-trained weights must not pass for a run's result. One that --stop-after ended was meant to end there."""
    name = without_scheme(name)
    run = locate_folder(name) if is_bucket(name) else Path(name).expanduser()
    # Version 0.1 named no holder, and wrote no summary beside checkpoints that lay elsewhere.
    is_checkpoint_place = exists(run / OWNER) and "holder" in get_json(run / OWNER)
    if not exists(run / RECORD) and not is_checkpoint_place:
        return
    status = read_summary(run).get("status", "running or killed")
    if status not in ("done", "stopped"):
        raise InputError(
            f"{name} has not finished (status: {status}). Run its command again, "
            "or add --weights last to take its newest checkpoint as it is."
        )


def _shipped(run: Folder) -> dict[str, Any]:
    """The step and weights of the model that a run ended with. Empty if it has not ended, or ended under 0.1."""
    summary = read_summary(run)
    if summary.get("status") not in ("done", "stopped"):
        return {}
    return summary.get("model") or {}


def shipped_step(summary: Mapping[str, Any]) -> int | None:
    """The step whose weights are in model/. A summary of version 0.1 does not say, and then it is the last."""
    model = summary.get("model") or {}
    return model.get("step", summary.get("steps"))


def _wants_ema(named: Folder, checkpoint: Folder, which: Which | None) -> bool:
    """The default weights and the best are those that were judged."""
    if which is None:
        return _shipped(named).get("weights") == "ema"
    if which == "best":
        return judged_ema(get_json(checkpoint / PROGRESS).get("best_results"))
    return which == "ema"


def _choose(name: str | Path, path: Folder, which: Which | None) -> Folder:
    """The model or the sound checkpoint that `path` stands for."""
    if exists(path / RECORD):
        return _choose_in_run(path, which)
    if exists(path / MANIFEST) or exists(path / PROGRESS):
        if problem := damage(path):
            raise InputError(f"{problem} Use another checkpoint.")
        if which == "best":
            raise InputError(f"{name} is one checkpoint. For the best weights give its run, or leave out --weights.")
        return path
    if not isinstance(path, Path) and any(exists(path / file) for file in _MODEL_FILES):
        path = _cached_folder(path)
    if exists(path / OWNER):  # what --checkpoints named
        read_record(path / OWNER)  # which refuses a later format
    if not isinstance(path, Path) or exists(path / OWNER):
        return _choose_checkpoint(Checkpoints(path), path, which)
    if which is not None:
        raise InputError(f"{name} is not a run or a checkpoint, so it has no {which} weights. Leave out --weights.")
    return path


def _choose_in_run(run: Folder, which: Which | None) -> Folder:
    record = read_record(run / RECORD)
    has_model = (_shipped(run) or read_summary(run).get("status") == "done") and exists(run / MODEL)
    if which is None and has_model:
        if isinstance(run, Path):
            return run / MODEL
        if not _shipped(run):
            return _cached_folder(run / MODEL)
    elsewhere = record.get("checkpoints")
    folder = locate_folder(elsewhere) if elsewhere else run / "checkpoints"
    return _choose_checkpoint(Checkpoints(folder), run, which)


def _choose_checkpoint(checkpoints: Checkpoints, run: Folder, which: Which | None) -> Folder:
    shipped = _shipped(run)
    if shipped and which in (None, "ema"):
        return _verified(checkpoints, shipped["step"])
    newest = checkpoints.newest_sound()
    if newest is None:
        raise InputError(f"{run} has no checkpoint yet. Wait for its first save, or train it further.")
    if which != "best":
        return checkpoints.path(newest)
    best = get_json(checkpoints.path(newest) / PROGRESS).get("best_step")
    if best not in checkpoints.steps():
        raise InputError(f"{run} has not kept its best step ({best}). Train with --keep-best, or take the last.")
    return _verified(checkpoints, best)


def _verified(checkpoints: Checkpoints, step: int) -> Folder:
    if problem := damage(checkpoints.path(step)):
        raise InputError(f"{problem} Give another checkpoint, or --weights last.")
    return checkpoints.path(step)


def _open_checkpoint(checkpoint: Folder, options: LoadOptions, ema: bool) -> ModelFiles:
    described = described_model(checkpoint)
    files = open_model(described, replace(options, weights_follow=True))
    return replace(files, weights=files.weights | checkpoint_weights(checkpoint, ema), path=described.parent)


def described_model(checkpoint: Folder) -> Path:
    """A local folder with the checkpoint's configuration and tokenizer."""
    local = checkpoint if isinstance(checkpoint, Path) else _download_description(checkpoint)
    return local / "model"


def _cached_folder(folder: "UPath") -> Path:
    """A local copy of a model folder in a bucket, made again whenever one of its files changes."""
    with store_errors(folder):
        files = folder.fs.find(folder.path, maxdepth=2)
        versions = {}
        for file in files:
            name = file.removeprefix(folder.path).lstrip("/")
            if _IN_A_MODEL.fullmatch(name):
                versions[name] = folder.fs.ukey(file)

    def fill(into: Path) -> None:
        for name in versions:
            download(folder / name, into / name)

    return cached("models", digest(str(folder), versions), fill)


def _download_description(checkpoint: "UPath") -> Path:
    """A local copy of the checkpoint's model/: the configuration and the tokenizer."""
    manifest = get_json(checkpoint / MANIFEST)
    hashes = {name: sha256 for name, sha256 in manifest["files"].items() if "/" in name}

    def fill(folder: Path) -> None:
        for name in hashes:
            download(checkpoint / name, folder / name)

    return cached("descriptions", digest(hashes), fill)


def checkpoint_weights(checkpoint: Folder, ema: bool = False) -> LazyStateDict:
    tensors = read_shards(checkpoint)
    weights = _with_prefix(tensors, "model/")
    if not ema:
        return weights
    averaged = _with_prefix(tensors, "ema/")
    if not averaged:
        raise InputError(f"{checkpoint} has no EMA weights. Train with --ema DECAY to keep them.")
    return weights | averaged


def _with_prefix(tensors: LazyStateDict, prefix: str) -> LazyStateDict:
    return {name.removeprefix(prefix): read for name, read in tensors.items() if name.startswith(prefix)}


def stored_digest(name: str) -> str:
    """A hash of the weights and the configuration that `find_model` opens by default."""
    path = _choose(name, _locate(name), None)
    if isinstance(path, Path) and not exists(path / MANIFEST):
        return model_digest(path)
    hashes = get_json(path / MANIFEST)["files"]  # a checkpoint, which has just been verified against these
    return digest({file: sha256 for file, sha256 in hashes.items() if file.endswith((".safetensors", "/config.json"))})
