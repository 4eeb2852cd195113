"""Paths in a model's description: finding a base that has moved, and leaving this machine's paths out of a copy."""

import os
from pathlib import Path, PurePath
from typing import Any

from treadle.storage.files import read_json, write_json

_DESCRIPTIONS = ("config.json", "adapter_config.json", "writer.json", "tokenizer_config.json", "treadle.json")
_PATH_KEYS = ("name", "init", "base", "template", "tokenizer")
_BASE_KEYS = ("base_model_name_or_path", "name")
_PATH_KEY_ENDINGS = ("name_or_path", "_file")


def where_it_is_now(name: str, dependent: Path) -> str:
    """`name` is the place of the base of the model in `dependent`. If it is gone, look where the two would be had
    they been moved together, and in the current folder. The caller checks by content that it is the same base.
    """
    if not _is_path(name) or os.path.exists(name):
        return name
    parts = [part for part in PurePath(name).parts if part != PurePath(name).anchor]
    dependent = dependent.resolve()
    shortest = len(PurePath(_short_name(name)).parts)
    for count in range(len(parts), shortest - 1, -1):
        for folder in (*dependent.parents, Path.cwd(), Path.home()):
            candidate = folder.joinpath(*parts[-count:])
            if candidate != dependent and (candidate / "config.json").exists():
                return str(candidate)
    return name


def remove_local_paths(folder: Path, staying_at: Path | None = None) -> None:
    """In the files that describe a model, shorten each local path to the name of what it points to.

    A model that is `staying_at` a place on this machine keeps as much as `where_it_is_now` needs to find its base.
    """
    for name in _DESCRIPTIONS:
        for file in folder.rglob(name):
            description = read_json(file)
            shortened = _shortened(description, staying_at)
            if shortened != description:
                write_json(file, shortened)


def _shortened(description: dict[str, Any], staying_at: Path | None) -> dict[str, Any]:
    shortened: dict[str, Any] = {}
    for key, value in description.items():
        holds_path = key in _PATH_KEYS or key.endswith(_PATH_KEY_ENDINGS)
        if isinstance(value, dict):
            shortened[key] = _shortened(value, staying_at)
        elif not holds_path or not isinstance(value, str) or not _is_path(value):
            shortened[key] = value
        elif staying_at is not None and key in _BASE_KEYS:
            shortened[key] = _findable_name(value, staying_at)
        else:
            shortened[key] = _short_name(value)
    return shortened


def _is_path(name: str) -> bool:
    return os.path.isabs(name) or name.startswith("./")


def _findable_name(path: str, dependent: Path) -> str:
    """The path from the nearest folder that holds both, or from the home folder if that is nearer."""
    place = Path(path).resolve()
    searched = {*dependent.resolve().parents, Path.home().resolve()}
    needed = len(PurePath(_short_name(path)).parts)
    for folder in place.parents[needed - 1 :]:
        if folder in searched:
            return f"./{place.relative_to(folder).as_posix()}"
    return _short_name(path)


def _short_name(path: str) -> str:
    """With "./" in front, so that it is never taken for a name on the Hub."""
    place = PurePath(path)
    if place.name == "model":  # that of a run
        return f"./{place.parent.name}/model"
    return f"./{place.name}"
