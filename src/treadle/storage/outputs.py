"""Writing what a command makes for the user: under a lock, and replacing only what an earlier command wrote.

    out = local_output(name)                            # a URL is refused
    with writing_folder(out, inputs=files) as scratch:  # or writing_file
        ...

A folder keeps a list of the files that were written into it, with their hashes. Every other file is the user's.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from treadle.errors import InputError, notice
from treadle.redaction import URL_START
from treadle.storage.files import PARTIAL, check_format, naming_full_disk, read_json, remove, replacing, write_json
from treadle.storage.fingerprints import file_digest

FORMAT_VERSION = 1
WRITTEN_LIST = ".treadle-files.json"
_ENTRY_POINTS = ("config.json", "adapter_config.json", "writer.json", "prepared.json")
"""Nothing opens a folder that lacks its entry point, so that is the first file to go and the last to come."""

Recognise = Callable[[Path], Iterable[Path]]
"""Finds the files of an output from before folders kept a list."""


def local_output(name: str | Path) -> Path:
    name = str(name).removeprefix("file://")
    if URL_START.match(name):
        shown = re.sub(":/+", "://", name, count=1)
        raise InputError(
            f"--out {shown} is a URL, and this output is written to a disk. Give a local path, then upload it."
        )
    return Path(name).expanduser()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Refuses at once if another process is writing `path`. The lock goes with a process that is killed."""
    file = path.with_name(f".{path.name}.lock")
    lock = FileLock(file, timeout=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another process is writing {path}. Wait for it, or give another --out.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {path.parent}: {error.strerror}. Give another --out.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it on release
            file.unlink()
        lock.release()


@contextmanager
def writing_file(path: Path, what: str, is_own: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields a scratch path, which then replaces `path`. A file that is there must be `what`, as `is_own` tells."""
    path = path.resolve()
    with locked(path):
        if path.exists() and not (path.is_file() and is_own(path)):
            raise InputError(f"{path} exists and is not {what}. Give another --out.")
        with replacing(path) as scratch:
            yield scratch


def written_files(folder: Path, recognise: Recognise) -> dict[str, list[str]]:
    """By name, the hashes that a file has if it is still as it was written."""
    content = _read_list(folder)
    if content is not None:
        listed = content["files"]
        # Only what lies in the folder, whatever the list says.
        return {name: listed[name] for name in _names_below(folder) if isinstance(listed.get(name), list)}
    return {file.relative_to(folder).as_posix(): [file_digest(file)] for file in recognise(folder) if file.is_file()}


def changed_since_written(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of the files that differ from the folder's list. Without a list, nothing can be told."""
    written = written_files(folder, lambda unlisted: [])
    return [name for name in names if name in written and file_digest(folder / name) not in written[name]]


def is_as_written(folder: Path) -> bool:
    """True if the folder was finished, and each file that was written into it is still there, unchanged."""
    content = _read_list(folder)
    if content is None or "unfinished" in content:
        return False
    return _unchanged(folder, written_files(folder, lambda unlisted: []), ()).keys() == content["files"].keys()


def check_folder(folder: Path, what: str, is_own: Callable[[Path], bool]) -> None:
    """Before the work, refuse a folder that has files and is not `what`, such as "an earlier export"."""
    if not folder.exists():
        return
    if folder.is_dir():
        is_empty = all(name.startswith(".") for name in os.listdir(folder))
        was_cut_short = "unfinished" in (_read_list(folder) or {})
        if is_empty or was_cut_short or is_own(folder):
            return
    raise InputError(f"{folder} exists and is not {what}. Give another --out.")


@contextmanager
def writing_folder(
    folder: Path,
    recognise: Recognise,
    *,
    inputs: Iterable[str] = (),
    stays: Callable[[str], bool] = lambda name: False,
    set_aside: bool = False,
) -> Iterator[Path]:
    """Yields an empty scratch folder, whose files then replace those that were written into `folder` before.

    Files of the user's, `inputs` among them, are left alone. If one has the name of a new file, the command is
    refused, or with `set_aside` that file is renamed. An earlier file whose name `stays` goes only if it is replaced.
    """
    folder = folder.resolve()
    scratch = folder.with_name(f".{folder.name}.new{PARTIAL}")
    with locked(folder):
        remove(scratch)  # left by a process that was killed
        scratch.mkdir()
        try:
            with naming_full_disk(folder):
                yield scratch
            earlier = _unchanged(folder, written_files(folder, recognise), inputs)
            new = {name: [file_digest(scratch / name)] for name in _names_below(scratch)}
            for name in new.keys() - earlier.keys():
                _make_room(folder / name, new[name], set_aside)
            kept = {name: hashes for name, hashes in earlier.items() if stays(name) and name not in new}
            _move_in(scratch, folder, earlier, new, kept)
        finally:
            remove(scratch)


def _names_below(folder: Path) -> list[str]:
    names = []
    for parent, _, files in os.walk(folder):
        names += [Path(parent, file).relative_to(folder).as_posix() for file in files]
    return names


def _unchanged(folder: Path, written: dict[str, list[str]], inputs: Iterable[str]) -> dict[str, list[str]]:
    """Those that may be replaced. A file that has been edited, or that the command reads, is the user's now."""
    input_paths = {Path(file).resolve() for file in inputs}
    unchanged = {}
    for name, hashes in written.items():
        file = folder / name
        if file.is_file() and file not in input_paths and file_digest(file) in hashes:
            unchanged[name] = hashes
    return unchanged


def _make_room(file: Path, new_hashes: list[str], set_aside: bool) -> None:
    """If a file of the user's has the name of a new one, refuse, or with `set_aside` rename it."""
    if not os.path.lexists(file) or (file.is_file() and file_digest(file) in new_hashes):
        return
    if not set_aside:
        raise InputError(
            f"{file} would be overwritten, and it was not written by this command, or has been changed since. "
            "Move or delete it, or give another --out."
        )
    names = (file.with_name(f"{file.name}.kept-{number}") for number in itertools.count(1))
    free = next(name for name in names if not os.path.lexists(name))
    file.rename(free)
    notice(f"{file} was changed or added since the folder was last written. It is kept as {free.name}.")


def _move_in(
    scratch: Path, folder: Path, earlier: dict[str, list[str]], new: dict[str, list[str]], kept: dict[str, list[str]]
) -> None:
    """The folder itself stays, as a shell or a repository may be in it. Old and new files are never there together."""
    if not folder.exists():
        _write_list(scratch, new)
        scratch.rename(folder)
        return
    either = {name: earlier.get(name, []) + new.get(name, []) for name in earlier | new}
    _write_list(folder, either, unfinished=True)
    for name in sorted(earlier.keys() - kept.keys(), key=_is_entry_point, reverse=True):
        (folder / name).unlink()
        if "/" in name:
            with suppress(OSError):  # unless it is empty now
                (folder / name).parent.rmdir()
    for name in sorted(new, key=_is_entry_point):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(folder / name)
    _write_list(folder, kept | new)


def _is_entry_point(name: str) -> bool:
    return name in _ENTRY_POINTS


def _read_list(folder: Path) -> dict[str, Any] | None:
    """A damaged list counts as none, so that it cannot keep a run from writing its model."""
    try:
        content = read_json(folder / WRITTEN_LIST)
    except InputError:
        return None
    check_format(content, FORMAT_VERSION, folder / WRITTEN_LIST)
    return content if isinstance(content.get("files"), dict) else None


def _write_list(folder: Path, files: dict[str, list[str]], unfinished: bool = False) -> None:
    content: dict[str, object] = {"format_version": FORMAT_VERSION, "files": dict(sorted(files.items()))}
    if unfinished:
        content["unfinished"] = True
    write_json(folder / WRITTEN_LIST, content)
