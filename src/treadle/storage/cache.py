"""Results that are slow to make, kept in the user's cache under a hash of all that they depend on.

An entry is a folder. It lists its files with their hashes, and is made again if one of them is missing or differs.
"""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock

from treadle.errors import InputError, notice
from treadle.storage.cache_use import mark_in_use
from treadle.storage.files import cache_folder, read_json, replacing, write_json
from treadle.storage.fingerprints import file_digest

CONTENTS = ".contents.json"
QUICK_TOKENS = 2**18
"""A pass over so few tokens costs no more than the cache would."""


def kernels_folder() -> Path:
    """Not in $TREADLE_CACHE, which holds data, and may be shared with other people and other machines."""
    return platformdirs.user_cache_path("treadle-kernels")


def cached(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The folder for `key`, filled on first use. Of several processes one fills it, and the others wait."""
    folder = cache_folder() / kind / key[:32]
    mark_in_use(folder)
    if _is_sound(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if _is_sound(folder):
                return folder
            if (folder / CONTENTS).exists():
                notice(f"The cache at {folder} is damaged, so it is filled again.")
            with replacing(folder) as scratch:
                scratch.mkdir()
                fill(scratch)
                _list_contents(scratch)
    except OSError as error:
        raise InputError(
            f"Cannot fill the cache at {folder}: {error}. Free some space, or set TREADLE_CACHE to another folder."
        ) from error
    return folder


def find_cached(kind: str, key: str) -> Path | None:
    """The folder for `key`, if it has been filled. For a result that several ranks compute together."""
    folder = cache_folder() / kind / key[:32]
    mark_in_use(folder)
    return folder if _is_sound(folder) else None


def cached_array(kind: str, key: str, tokens: int, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """The result of `compute`, which reads so many tokens. It is cached unless they are few."""
    if tokens <= QUICK_TOKENS:
        return compute()
    folder = cached(kind, key, lambda into: np.save(into / "array.npy", compute()))
    return np.load(folder / "array.npy")


def _is_sound(folder: Path) -> bool:
    """True if the entry is complete, and each of its files has the hash that was listed."""
    try:
        hashes = read_json(folder / CONTENTS)["files"]
        return all(file_digest(folder / name) == sha256 for name, sha256 in hashes.items())
    except (InputError, OSError, KeyError):
        return False


def _list_contents(folder: Path) -> None:
    hashes = {}
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # or a power cut could leave a hash remembered for bytes that are lost
            hashes[path.relative_to(folder).as_posix()] = file_digest(path)
    write_json(folder / CONTENTS, {"files": hashes})
