"""A run's checkpoints. Each is written under a scratch name, gets a manifest of hashes, and only then its own name."""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle import collectives
from treadle.checkpoint.shards import load_shards, write_shards
from treadle.errors import InputError, RunFailed, notice
from treadle.files import PARTIAL, check_format, read_json, remove, write_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PROGRESS = "progress.json"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Oldest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def newest_sound(self) -> int | None:
        """Damaged ones are passed over with a notice. If all are damaged, starting afresh would hide the loss."""
        problems = []
        for step in reversed(self.steps()):
            if (problem := damage(self.path(step))) is None:
                for found in problems:
                    notice(f"{found} Using step {step} instead.")
                return step
            problems.append(problem)
        if problems:
            raise InputError(f"{problems[0]} No sound checkpoint is left. Restore one, or start anew in another --out.")
        return None

    def restore(self, state: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """Fill `state` from the newest sound checkpoint and return its progress, or None if there is none."""
        step = collectives.on_first_rank(self._choose)
        if step is None:
            return None
        try:
            load_shards(self.path(step), state)
        except OSError as error:
            raise InputError(f"{self.path(step)} does not fit this run: {error} Use another --out.") from error
        return read_json(self.path(step) / PROGRESS)

    def _choose(self) -> int | None:
        step = self.newest_sound()
        for later in [n for n in self.steps() if step is not None and n > step]:
            remove(aside := self.folder / f"damaged-step-{later}")
            self.path(later).rename(aside)  # else it would count among those to keep
        return step

    def save(
        self, step: int, state: Mapping[str, Tensor], progress: Mapping[str, Any], describe: Callable[[Path], None]
    ) -> None:
        """`describe` writes the model's configuration and tokenizer, so that a checkpoint opens by itself."""
        scratch = self.folder / f".step-{step}{PARTIAL}"

        def begin() -> None:
            for stale in self.folder.glob(f".*{PARTIAL}"):
                remove(stale)
            scratch.mkdir(parents=True)

        def finish() -> None:
            describe(scratch / "model")
            write_json(scratch / PROGRESS, progress)
            files = {path.relative_to(scratch).as_posix(): _hash(path) for path in scratch.rglob("*") if path.is_file()}
            write_json(scratch / MANIFEST, {"format_version": FORMAT_VERSION, "step": step, "files": files})
            scratch.rename(self.path(step))

        try:
            collectives.on_first_rank(begin)
            write_shards(scratch, state)
            collectives.on_first_rank(finish)
        except OSError as error:
            if collectives.rank() == 0:
                remove(scratch)
            raise RunFailed(
                f"Could not write {self.path(step)}: {error}. The earlier checkpoints are intact. "
                "Free some space and run the same command again."
            ) from error

    def prune(self, keep: Collection[int]) -> None:
        for step in set(self.steps()) - set(keep) if collectives.rank() == 0 else ():
            # Renamed first, so that a kill in mid-deletion leaves nothing that looks like a checkpoint.
            remove(self.path(step).rename(self.folder / f".old-{step}{PARTIAL}"))


def damage(checkpoint: Path) -> str | None:
    """What is wrong with it, if anything. The loader itself would pass over a missing shard or a flipped bit."""
    try:
        manifest = read_json(checkpoint / MANIFEST)
        files = dict(manifest["files"])
    except (InputError, KeyError, TypeError, ValueError):
        return f"The checkpoint {checkpoint} is damaged: {MANIFEST} is missing or unreadable."
    check_format(manifest, FORMAT_VERSION, checkpoint)
    for name, expected in files.items():
        if not (checkpoint / name).is_file():
            return f"The checkpoint {checkpoint} is damaged: {name} is missing."
        if _hash(checkpoint / name) != expected:
            return f"The checkpoint {checkpoint} is damaged: {name} does not match its hash."
    return None


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
