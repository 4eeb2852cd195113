"""Listing and clearing the cache. Its folder may hold other things, so entries are told by what treadle leaves."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import InputError
from treadle.storage.cache import CONTENTS, kernels_folder
from treadle.storage.cache_use import entries_in_use
from treadle.storage.files import PARTIAL, cache_folder, read_json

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
    KERNELS: "compiled CPU kernels",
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
_NAME = re.compile(r"\.?(?P<key>[0-9a-f]{32,}|[0-9a-f]{16}-\d+)(?P<ending>(\.[\w-]+)*)")
_KERNEL = re.compile(r"[0-9a-f]{24}\.so")
_KINDS_WITHOUT_MARK = ("digests", "ranges", "mirrors", "uploads")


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
    for folder in filter(_is_kind, _children(cache_folder())):
        kind = folder.name
        for path in _children(folder):
            name = _NAME.fullmatch(path.name)
            if name and not path.is_symlink():
                files = _written_files(path, kind, name["ending"])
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


def _is_kind(folder: Path) -> bool:
    """Another version of treadle may have further kinds."""
    return folder.name in KINDS or any(glob.iglob(f"{glob.escape(str(folder))}/*/{CONTENTS}"))


def _written_files(path: Path, kind: str, ending: str) -> list[Path] | None:
    """None if it is not treadle's. Other programs name things by hashes too, so that alone does not tell."""
    if (path / CONTENTS).exists():
        with suppress(InputError, KeyError):
            listed = read_json(path / CONTENTS)["files"]
            files = [file for file in _files_at(path) if file.relative_to(path).as_posix() in listed]
            return [*files, path / CONTENTS]
    is_lock = ending.endswith(".lock") and _size(path) == 0
    is_scratch = path.name.startswith(".") and ending.endswith((PARTIAL, ".old"))
    has_lock = path.with_name(f"{path.name}.lock").exists()  # 0.1 wrote no list of contents
    if is_lock or is_scratch or has_lock or kind in _KINDS_WITHOUT_MARK:
        return _files_at(path)
    return None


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
