"""Results that are slow to make, kept in the user's cache under a hash of all that they depend on."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from treadle.errors import InputError
from treadle.storage.files import cache_folder, replacing


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def cached(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The folder for `key`, filled on first use. Of several processes one fills it, and the others wait."""
    folder = cache_folder() / kind / key[:32]
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with replacing(folder) as scratch:
                    scratch.mkdir()
                    fill(scratch)
    except OSError as error:
        raise InputError(
            f"Cannot fill the cache at {folder}: {error}. Free some space, or set TREADLE_CACHE to another folder."
        ) from error
    return folder
