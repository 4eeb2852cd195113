"""A run's checkpoints. A manifest of hashes, written last, makes one whole.

On a disk it is written under a scratch name and then renamed. A bucket cannot rename, so there the manifest is all.
"""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from treadle import collectives
from treadle.errors import InputError, RunFailed, notice
from treadle.run.checkpoint_tensors import load_shards, write_shards
from treadle.storage.cache import digest
from treadle.storage.files import PARTIAL, cache_folder, check_format, read_json, remove, write_json
from treadle.storage.remote import Folder, Url, names_in, put_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PROGRESS = "progress.json"


class Checkpoints:
    def __init__(self, folder: Folder, background: bool = False) -> None:
        """With `background`, which all ranks must ask for together, `save` returns once it has copied the tensors."""
        self.folder, self.background = folder, background
        self._pending: Future[None] | None = None
        # A thread that used the training's own group would mix its messages with the training's.
        self._group = dist.new_group(backend="gloo") if background and collectives.ranks() > 1 else None

    def path(self, step: int) -> Any:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Oldest first."""
        return [n for n in self._begun() if isinstance(self.folder, Path) or (self.path(n) / MANIFEST).exists()]

    def _begun(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", name) for name in names_in(self.folder))
        return sorted(int(name[1]) for name in names if name)

    def newest_sound(self, together: bool = False) -> int | None:
        """Damaged ones are passed over with a notice. If all are damaged, starting afresh would hide the loss."""
        problems: list[str] = []
        own = slice(collectives.rank(), None, collectives.ranks())
        for step in reversed(collectives.on_first_rank(self.steps) if together else self.steps()):
            check = partial(damage, self.path(step))
            if not any(found := collectives.on_every_rank(partial(check, own)) if together else [check()]):
                for problem in problems:
                    notice(f"{problem} Using step {step} instead.")
                return step
            problems.append(next(filter(None, found)))
        if problems:
            raise InputError(f"{problems[0]} No sound checkpoint is left. Restore one, or start anew in another --out.")
        return None

    def restore(self, state: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """Fill `state` from the newest sound checkpoint and return its progress, or None if there is none."""
        step = self.newest_sound(together=True)
        if step is None:
            return None
        load_shards(self.path(step), state)
        collectives.on_first_rank(partial(self._set_aside_after, step))
        return collectives.on_first_rank(partial(read_json, self.path(step) / PROGRESS))

    def _set_aside_after(self, step: int) -> None:
        for later in [n for n in self.steps() if n > step]:
            _remove(aside := self.folder / f"damaged-step-{later}")
            self.path(later).rename(aside)  # else it would count among those to keep

    def save(
        self,
        step: int,
        state: Mapping[str, Tensor],
        progress: Mapping[str, Any],
        describe: Callable[[Path], None],
        keep: Collection[int] | None = None,
    ) -> None:
        """`describe` writes the model's configuration and tokenizer, so that a checkpoint opens by itself.

        Once this one is whole, those that are not in `keep` are deleted.
        """
        self.wait()
        with self._explained(step):
            collectives.on_first_rank(self._clear_leftovers)
            collectives.on_every_rank(partial(self._begin, self._scratch(step), progress, describe))
        if not self.background:
            return self._write(step, state, keep)
        frozen, writer = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}, ThreadPoolExecutor(1)
        self._pending = writer.submit(self._write, step, frozen, keep)
        writer.shutdown(wait=False)

    def wait(self) -> None:
        """Until a save in the background has ended. Its error, if any, is raised here."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _scratch(self, step: int) -> Path:
        if isinstance(self.folder, Path):
            return self.folder / f".step-{step}{PARTIAL}"
        return cache_folder() / "uploads" / f"{digest(self.folder.address)[:16]}-{collectives.rank()}"

    def _clear_leftovers(self) -> None:
        stale = [name for name in names_in(self.folder) if name.startswith(".") and name.endswith(PARTIAL)]
        for name in stale + [f"step-{step}" for step in set(self._begun()) - set(self.steps())]:
            _remove(self.folder / name)

    def _begin(self, scratch: Path, progress: Mapping[str, Any], describe: Callable[[Path], None]) -> None:
        if isinstance(self.folder, Url):
            remove(scratch)
        scratch.mkdir(parents=True, exist_ok=True)
        if collectives.rank() == 0:
            describe(scratch / "model")
            write_json(scratch / PROGRESS, progress)

    def _write(self, step: int, state: Mapping[str, Tensor], keep: Collection[int] | None) -> None:
        scratch = self._scratch(step)
        target = scratch if isinstance(self.folder, Path) else self.path(step)

        def hand_in(files: list[Path]) -> dict[str, str]:
            if collectives.rank() == 0:
                files += [scratch / PROGRESS, *(path for path in (scratch / "model").rglob("*") if path.is_file())]
            return {(name := file.relative_to(scratch).as_posix()): _hand_in(file, target / name) for file in files}

        def finish(files: dict[str, str]) -> None:
            if unseen := sorted({name for name in files if "/" not in name} - set(names_in(target))):
                raise RunFailed(
                    f"Rank 0 cannot see {target / unseen[0]}, which another rank wrote. "
                    "Give --checkpoints a bucket or a disk that all machines share."
                )
            put_json(target / MANIFEST, {"format_version": FORMAT_VERSION, "step": step, "files": files})
            if target == scratch:
                scratch.rename(self.path(step))

        with self._explained(step):
            own = write_shards(scratch, state, self._group)
            hashes = collectives.on_every_rank(partial(hand_in, own), self._group)
            collectives.on_first_rank(partial(finish, {k: v for part in hashes for k, v in part.items()}), self._group)
        if target != scratch:
            remove(scratch)
        if keep is not None:
            collectives.on_first_rank(partial(self.prune, keep), self._group)

    @contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError):  # other ranks may be removing it too
                remove(self._scratch(step))
            fix = "Free some space" if isinstance(self.folder, Path) else "Check the network and your access"
            raise RunFailed(
                f"Could not write {self.path(step)}: {error}. The earlier checkpoints are intact. "
                f"{fix} and run the same command again."
            ) from error

    def prune(self, keep: Collection[int]) -> None:
        """A kill in mid-deletion must leave nothing that looks like a checkpoint."""
        for path in (self.path(step) for step in self.steps() if step not in keep):
            if isinstance(path, Url):
                (path / MANIFEST).remove()
                path.remove()
            else:
                remove(path.rename(path.with_name(f".old-{path.name}{PARTIAL}")))


def damage(checkpoint: Any, share: slice = slice(None)) -> str | None:
    """What is wrong with it, or with a share of its files. Loading alone would pass over a flipped bit."""
    try:
        manifest = read_json(checkpoint / MANIFEST)
        files = dict(manifest["files"])
    except (InputError, KeyError, TypeError, ValueError) as error:
        if isinstance(checkpoint, Url) and type(error.__cause__) is OSError:  # the network's fault, not the file's
            raise error.__cause__ from None
        return f"The checkpoint {checkpoint} is damaged: {MANIFEST} is missing or unreadable."
    check_format(manifest, FORMAT_VERSION, checkpoint)
    for name in sorted(files)[share]:
        if not (checkpoint / name).exists():
            return f"The checkpoint {checkpoint} is damaged: {name} is missing."
        if _hash(checkpoint / name) != files[name]:
            return f"The checkpoint {checkpoint} is damaged: {name} does not match its hash."
    return None


def _hand_in(file: Path, target: Folder) -> str:
    """Make the file last, and give its hash."""
    if isinstance(target, Url):
        target.upload(file)
    else:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    return _hash(file)


def _hash(file: Folder) -> str:
    found = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**20 if isinstance(file, Path) else 2**25):
            found.update(block)
    return found.hexdigest()


def _remove(path: Folder) -> None:
    path.remove() if isinstance(path, Url) else remove(path)
