"""Listing and clearing the cache.

The folder may also hold the user's files, and other programs name things by hashes too. So a name alone never shows
that treadle wrote something, unless it has treadle's prefix.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import InputError
from treadle.storage.cache import CONTENTS, kernels_folder
from treadle.storage.cache_use import entries_in_use
from treadle.storage.files import CACHE_PREFIX, PARTIAL, cache_folder, read_json

KERNELS = "kernels"
KINDS = {
    "conversations": "conversations that treadle 0.1 tokenized",
    "demo": "the demo's text",
    "descriptions": "configurations and tokenizers of remote models",
    "digests": "hashes of large files",
    "documents": "hashes of documents",
    "downloads": "copies of remote data",
    "ends": "where the documents of prepared parts end",
    "groups": "hashes of a writer's groups",
    "held-out": "hashes of held-out documents",
    "mirrors": "checkpoints being read from a bucket",
    "models": "copies of models in buckets",
    "ranges": "parts of token shards in buckets",
    "readers": "copies of checkpoints that a writer reads with",
    "records": "data that was given from Python",
    "reference": "log-probabilities of reference models",
    "repeats": "where documents are repeated",
    "scans": "the largest ids of token files",
    "splits": "the splits that records name",
    "tokenizers": "learned tokenizers",
    "tokens": "tokenized data",
    "unread": "the rows that a branch has left to read",
    "uploads": "checkpoints being written to a bucket",
    "weights": "converted weights",
    "windows": "where rows of evaluation begin",
}
"""The folders of the cache, and what each holds."""
_KINDS_OF_RELEASE = ("conversations", "demo", "descriptions", "scans", "tokenizers", "tokens", "weights")
"""In these, treadle 0.1 wrote folders with no list of contents, each beside its lock."""
_NAME = re.compile(rf"\.?(?P<key>[0-9a-f]{{32}}|{CACHE_PREFIX}[0-9a-f-]{{16,}})(\.lock|\.old|\{PARTIAL})?")
_KERNEL = re.compile(r"[0-9a-f]{24}\.so")


@dataclass(frozen=True)
class Entry:
    kind: str
    key: str
    path: Path
    files: list[Path]
    """Those that treadle wrote, in the order in which to remove them."""
    size: int


def find_entries() -> Iterator[Entry]:
    """Locks and what a killed process left are entries too, with the key of the entry that they belong to."""
    for kind in KINDS:
        for path in _children(cache_folder() / kind):
            name = _NAME.fullmatch(path.name)
            if name is None:
                continue
            files = _written_files(path)
            if files is not None:
                yield Entry(kind, name["key"], path, files, sum(map(_size, files)))
    for path in _children(kernels_folder()):
        if _KERNEL.fullmatch(path.name):
            yield Entry(KERNELS, path.stem, path, [path], _size(path))


def clear() -> tuple[list[Entry], list[Entry]]:
    """Returns the entries that were removed, and those that stay because a running process uses them."""
    removed = []
    kept = []
    with entries_in_use(cache_folder()) as in_use:
        for entry in list(find_entries()):  # all first, as some are told by the locks beside them
            if f"{entry.kind}/{entry.key}" in in_use:
                kept.append(entry)
            else:
                _remove(entry)
                removed.append(entry)
        if not in_use:
            for folder in {entry.path.parent for entry in removed}:
                _remove_if_empty(folder)
    return removed, kept


def _written_files(path: Path) -> list[Path] | None:
    """The files at `path` that treadle wrote. None if it is not treadle's."""
    if path.is_symlink():
        return None
    is_scratch = path.name.startswith(".") and path.suffix in (PARTIAL, ".old")
    if is_scratch or path.name.startswith(CACHE_PREFIX):
        return _files_at(path)
    if path.suffix == ".lock":
        guarded = path.with_suffix("")
        guards_ours = not os.path.lexists(guarded) or _written_files(guarded) is not None
        return [path] if guards_ours and _size(path) == 0 else None
    if (path / CONTENTS).exists():
        return _listed_files(path)
    if path.parent.name in _KINDS_OF_RELEASE and path.is_dir() and path.with_suffix(".lock").exists():
        return _files_at(path)
    return None


def _listed_files(folder: Path) -> list[Path]:
    """The list comes last, so that a `clear` that is killed can be run again."""
    files = [file for file in _files_at(folder) if file != folder / CONTENTS]
    with suppress(InputError, KeyError):  # with a damaged list, the next use would replace the whole folder too
        listed = read_json(folder / CONTENTS)["files"]
        files = [file for file in files if file.relative_to(folder).as_posix() in listed]
    return [*files, folder / CONTENTS]


def _children(folder: Path) -> list[Path]:
    """Sorted, so that an entry goes before its lock."""
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [Path(parent, name) for parent, _, names in os.walk(path) for name in names]


def _size(file: Path) -> int:
    try:
        return file.lstat().st_size
    except FileNotFoundError:  # a running job has removed it
        return 0


def _remove(entry: Entry) -> None:
    for file in entry.files:
        file.unlink(missing_ok=True)
    for folder, _, _ in os.walk(entry.path, topdown=False):
        _remove_if_empty(Path(folder))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
