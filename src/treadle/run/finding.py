"""From what a user calls MODEL (a run, a checkpoint, a model folder, a .pt file or a Hub name) to a stored model."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from treadle.errors import InputError
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.models.registry import open_model
from treadle.models.weights import LazyStateDict
from treadle.run.checkpoint_tensors import read_shards
from treadle.run.checkpoints import MANIFEST, PROGRESS, Checkpoints, damage
from treadle.storage.cache import cached, digest
from treadle.storage.files import read_json
from treadle.storage.hub import locate
from treadle.storage.remote import Folder, Url, is_bucket, locate_folder

Which = Literal["last", "best", "ema"]


def find_model(name: str | Path, opening: LoadOptions | None = None, which: Which | None = None) -> ModelFiles:
    """For a run, the default is its model/ if it has finished, else its newest checkpoint."""
    path: Any = locate_folder(name) if is_bucket(name) else locate(name, weights=True)
    try:
        return _open(name, path, opening, which)
    except OSError as error:
        raise InputError(f"{name} cannot be read ({error}). Check the address and your access.") from error


def _open(name: str | Path, path: Any, opening: LoadOptions | None, which: Which | None) -> ModelFiles:
    if (path / "record.json").exists():
        path = _within_run(path, which)
    elif (path / MANIFEST).exists() or (path / PROGRESS).exists():
        if problem := damage(path):
            raise InputError(f"{problem} Use another checkpoint.")
    elif isinstance(path, Url) or (path / "run.json").exists():  # what --checkpoints named
        path = _among(Checkpoints(path), name, which)
    elif which is not None:
        raise InputError(f"{name} is not a run or a checkpoint, so it has no {which} weights. Leave out --weights.")
    if not (path / MANIFEST).exists():
        return open_model(path, opening)
    near = _without_tensors(path) if isinstance(path, Url) else path
    stored = open_model(near / "model", replace(opening or LoadOptions(), weights_follow=True))
    return replace(stored, weights=stored.weights | checkpoint_weights(path, ema=which == "ema"), path=near)


def _without_tensors(checkpoint: Any) -> Path:
    """A local copy of the configuration and the tokenizer."""
    files = {name: found for name, found in read_json(checkpoint / MANIFEST)["files"].items() if "/" in name}

    def fetch(folder: Path) -> None:
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes((checkpoint / name).read_bytes())

    return cached("descriptions", digest(files), fetch)


def checkpoint_weights(checkpoint: Folder, ema: bool = False) -> LazyStateDict:
    tensors = read_shards(checkpoint)
    live, averaged = (
        {name.removeprefix(prefix): read for name, read in tensors.items() if name.startswith(prefix)}
        for prefix in ("model/", "ema/")
    )
    if ema and not averaged:
        raise InputError(f"{checkpoint} has no EMA weights. Train with --ema DECAY to keep them.")
    return live | averaged if ema else live


def _within_run(run: Path, which: Which | None) -> Folder:
    finished = (run / "summary.json").exists() and read_json(run / "summary.json").get("status") == "done"
    if which is None and finished and (run / "model").exists():
        return run / "model"
    elsewhere = read_json(run / "record.json").get("checkpoints")
    return _among(Checkpoints(locate_folder(elsewhere) if elsewhere else run / "checkpoints"), run, which)


def _among(checkpoints: Checkpoints, run: object, which: Which | None) -> Folder:
    step = checkpoints.newest_sound()
    if step is None:
        raise InputError(f"{run} has no checkpoint yet. Wait for its first save, or train it further.")
    if which == "best":
        best = read_json(checkpoints.path(step) / PROGRESS).get("best_step")
        if best not in checkpoints.steps():
            raise InputError(f"{run} has not kept its best step ({best}). Train with --keep-best, or take the last.")
        if problem := damage(checkpoints.path(best)):
            raise InputError(f"{problem} Take the last weights instead.")
        step = best
    return checkpoints.path(step)
