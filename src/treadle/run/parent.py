"""From what --from names to a run and one of its checkpoints. Nothing here writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.run.checkpoints import MANIFEST, PROGRESS, Checkpoints, damage
from treadle.run.config_file import CONFIG
from treadle.run.record import OWNER, RECORD, read_record
from treadle.storage.remote import Folder, exists, get_json, locate_folder


@dataclass(frozen=True)
class Parent:
    run: Path
    record: dict[str, Any]
    checkpoint: Folder
    step: int


def find_parent(name: str) -> Parent:
    """`name` is a run, the place of its checkpoints, or one of them. The first two mean the newest that is sound."""
    path = locate_folder(name)
    try:
        if exists(path / MANIFEST) or exists(path / PROGRESS):
            return _of_checkpoint(name, path)
        run = path if isinstance(path, Path) and exists(path / RECORD) else _run_of(name, path)
        record = read_record(run / RECORD)
        checkpoints = Checkpoints(locate_folder(record.get("checkpoints") or run / "checkpoints"))
        step = checkpoints.newest_sound()
    except OSError as error:
        raise InputError(f"--from {name} cannot be read ({error}). Check the address and your access.") from error
    if step is None:
        raise InputError(f"--from {name} has no checkpoint yet. Wait for its first save, or train it further.")
    return Parent(run, record, checkpoints.path(step), step)


def _of_checkpoint(name: str, checkpoint: Folder) -> Parent:
    if problem := damage(checkpoint):
        raise InputError(f"{problem} Give --from another checkpoint.")
    run = _run_of(name, checkpoint.parent)
    return Parent(run, read_record(run / RECORD), checkpoint, get_json(checkpoint / PROGRESS)["step"])


def _run_of(name: str, place: Folder) -> Path:
    """The run folder whose checkpoints lie in `place`."""
    candidates = []
    if exists(place / OWNER):
        candidates.append(Path(get_json(place / OWNER).get("run", "")))
    if isinstance(place, Path) and place.name == "checkpoints":
        candidates.append(place.parent)
    for run in candidates:
        if run.is_absolute() and (run / RECORD).is_file() and (run / CONFIG).is_file():
            return run
    if not exists(locate_folder(name)):
        raise InputError(f"--from {name} does not exist. Give a run folder, or one of its checkpoints.")
    raise InputError(
        f"--from {name} is not a run, nor a checkpoint whose run folder can be found. A branch needs that folder's "
        f"{RECORD} and {CONFIG}. To start from the weights alone, use --init."
    )


def same_place(first: str | Path, second: str | Path) -> bool:
    places = [locate_folder(name) for name in (first, second)]
    resolved = [place.resolve() if isinstance(place, Path) else str(place).rstrip("/") for place in places]
    return resolved[0] == resolved[1]
