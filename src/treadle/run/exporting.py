"""From a run, or any other stored model, to a model folder that stands alone."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from treadle.models.folder import DEFAULTS_FILE, ModelFiles, write_model
from treadle.models.weights import in_dtype
from treadle.storage.cache import digest
from treadle.storage.files import check_destination, read_json

_EXPORTED_SUFFIXES = (".json", ".safetensors", ".jinja", "")


def check_export(source: str | Path, out: Path) -> None:
    check_destination(out, f"an earlier export of {source}", partial(_is_export_of, source))


def write_export(
    source: str | Path, files: ModelFiles, out: Path, dtype: str | None, merge: bool, bundle: bool
) -> None:
    """A tensor at a time. `files` are those of `source`."""
    model, weights = files.model, files.weights
    if merge:
        model, weights = model.merged(weights)
    if bundle:
        model = model.bundled()
    if dtype:  # buffers, such as a router's bias, stay exact
        parameters = {name: weights[name] for name, _ in model.named_parameters() if name in weights}
        weights = weights | in_dtype(parameters, getattr(torch, dtype))
    defaults = {**files.inference_defaults, "export_of": _origin(source)}
    write_model(out, replace(files, model=model, weights=weights, inference_defaults=defaults))


def _origin(source: str | Path) -> str:
    return digest(Path(source).resolve())[:16]


def _is_export_of(source: str | Path, folder: Path) -> bool:
    """And nothing has been added to it since, such as a model card or a repository."""
    if not (folder / DEFAULTS_FILE).exists():
        return False
    for path in folder.rglob("*"):
        if path.name.startswith(".") or path.suffix not in _EXPORTED_SUFFIXES:
            return False
    return read_json(folder / DEFAULTS_FILE).get("export_of") == _origin(source)
