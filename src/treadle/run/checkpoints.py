"""A run's checkpoints. A manifest of hashes, written last, makes one whole.

On a disk it is written under a scratch name and then renamed. A bucket cannot rename, so there the manifest is all.
"""

import hashlib
import json
import os
import re
import shutil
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
from treadle.ops import device as devices
from treadle.run.checkpoint_tensors import load_shards, write_shards
from treadle.storage.cache_use import mark_in_use
from treadle.storage.files import PARTIAL, cache_path, check_format, remove, write_json
from treadle.storage.fingerprints import digest
from treadle.storage.remote import Folder, delete, exists, get_json, names_in, put_json, rename, store_errors, upload

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PROGRESS = "progress.json"


class Checkpoints:
    def __init__(self, folder: Folder, background: bool = False) -> None:
        """With `background`, which all ranks must ask for together, `save` returns once it has copied the tensors."""
        self.folder = folder
        self.background = background
        self._in_bucket = not isinstance(folder, Path)
        self._pending: Future[None] | None = None
        self._group: collectives.Group = None
        if background and collectives.ranks() > 1:
            # A thread that used the training's own group would mix its messages with the training's.
            self._group = dist.new_group(backend="gloo")

    def path(self, step: int) -> Folder:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Those that were written to the end, oldest first."""
        steps = self._begun_steps()
        if self._in_bucket:
            return [step for step in steps if exists(self.path(step) / MANIFEST)]
        return steps

    def _begun_steps(self) -> list[int]:
        matches = [re.fullmatch(r"step-(\d+)", name) for name in names_in(self.folder)]
        return sorted(int(match[1]) for match in matches if match)

    def newest_sound(self, together: bool = False) -> int | None:
        """Damaged ones are passed over with a notice. If all are damaged, starting afresh would hide the loss.

        With `together` all ranks call it, and they share the work of hashing.
        """
        steps = collectives.on_first_rank(self.steps) if together else self.steps()
        problems: list[str] = []
        for step in reversed(steps):
            problem = damage_on_any_rank(self.path(step)) if together else damage(self.path(step))
            if problem is None:
                for passed_over in problems:
                    notice(f"{passed_over} Using step {step} instead.")
                return step
            problems.append(problem)
        if problems:
            raise InputError(f"{problems[0]} No sound checkpoint is left. Restore one, or start anew in another --out.")
        return None

    def restore(self, state: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """Fill `state` from the newest sound checkpoint and return its progress, or None if there is none."""
        step = self.newest_sound(together=True)
        if step is None:
            return None
        load_shards(self.path(step), state)
        collectives.on_first_rank(partial(self._tidy_after, step))
        return collectives.on_first_rank(partial(get_json, self.path(step) / PROGRESS))

    def _tidy_after(self, sound_step: int) -> None:
        """Set aside the later checkpoints, which are damaged and must not count among those to keep."""
        self._clear_leftovers()  # as no further save may follow
        for step in self.steps():
            if step > sound_step:
                name = f"damaged-step-{step}"
                delete(self.folder / name)
                rename(self.path(step), name)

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
        with self._explaining_errors(step):
            collectives.on_first_rank(self._clear_leftovers)
            collectives.on_every_rank(partial(self._begin, self._scratch(step), progress, describe))
        if self.background:
            self._write_in_background(step, state, keep)
        else:
            self._write(step, state, keep)

    def copy_in(self, checkpoint: Folder) -> None:
        """Make another run's checkpoint one of these. One rank calls it."""
        manifest = get_json(checkpoint / MANIFEST)
        step = manifest["step"]
        if step in self.steps():
            return
        folder = self.path(step) if self._in_bucket else self._scratch(step)
        with self._explaining_errors(step), store_errors(checkpoint), store_errors(folder):
            for name in manifest["files"]:
                target = folder / name
                if isinstance(target, Path):
                    target.parent.mkdir(parents=True, exist_ok=True)
                with (checkpoint / name).open("rb") as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy, 2**25)
            self._commit(step, manifest["files"])

    def wait(self) -> None:
        """Until a save in the background has ended. Its error, if any, is raised here."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def _scratch(self, step: int) -> Path:
        """The local folder in which this rank writes its files."""
        if isinstance(self.folder, Path):
            return self.folder / f".step-{step}{PARTIAL}"
        scratch = cache_path("uploads", f"{digest(str(self.folder))[:16]}-{collectives.rank()}")
        mark_in_use(scratch)
        return scratch

    def _clear_leftovers(self) -> None:
        """What a save or a deletion left when it was killed."""
        for name in names_in(self.folder):
            if name.startswith(".") and name.endswith(PARTIAL):
                delete(self.folder / name)
        for step in set(self._begun_steps()) - set(self.steps()):
            delete(self.path(step))

    def _begin(self, scratch: Path, progress: Mapping[str, Any], describe: Callable[[Path], None]) -> None:
        if self._in_bucket:
            remove(scratch)
        scratch.mkdir(parents=True, exist_ok=True)
        if collectives.rank() == 0:
            describe(scratch / "model")
            write_json(scratch / PROGRESS, progress)

    def _write_in_background(self, step: int, state: Mapping[str, Tensor], keep: Collection[int] | None) -> None:
        # Imported here, because two threads that import parts of torch at once can find them half made.
        import torch.distributed.checkpoint  # noqa: F401

        snapshot = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        # PyTorch's writer opens a stream on the thread's device even for tensors on the host.
        device = max((tensor.device for tensor in state.values()), key=devices.is_accelerator)
        executor = ThreadPoolExecutor(1, initializer=devices.enter, initargs=(device,))
        self._pending = executor.submit(self._write, step, snapshot, keep)
        executor.shutdown(wait=False)

    def _write(self, step: int, state: Mapping[str, Tensor], keep: Collection[int] | None) -> None:
        with self._explaining_errors(step):
            shards = write_shards(self._scratch(step), state, self._group)
            hashes: dict[str, str] = {}
            for of_one_rank in collectives.on_every_rank(partial(self._persist, step, shards), self._group):
                hashes.update(of_one_rank)
            collectives.on_first_rank(partial(self._commit, step, hashes), self._group)
        if self._in_bucket:
            remove(self._scratch(step))
        if keep is not None:
            collectives.on_first_rank(partial(self.prune, keep), self._group)

    def _persist(self, step: int, shards: list[Path]) -> dict[str, str]:
        """Upload this rank's files, or flush them to the disk. Returns their hashes by name."""
        scratch = self._scratch(step)
        checkpoint = self.path(step)
        files = list(shards)
        if collectives.rank() == 0:
            files.append(scratch / PROGRESS)
            files += [path for path in (scratch / "model").rglob("*") if path.is_file()]
        hashes = {}
        for file in files:
            name = file.relative_to(scratch).as_posix()
            if isinstance(checkpoint, Path):
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            else:
                upload(file, checkpoint / name)
            hashes[name] = _hash(file)
        return hashes

    def _commit(self, step: int, hashes: dict[str, str]) -> None:
        """Make the checkpoint whole, once every rank's files are in place."""
        folder = self.path(step) if self._in_bucket else self._scratch(step)
        expected = {name for name in hashes if "/" not in name}
        unseen = sorted(expected - set(names_in(folder)))
        if unseen:
            raise RunFailed(
                f"Rank 0 cannot see {folder / unseen[0]}, which another rank wrote. "
                "Give --checkpoints a bucket or a disk that all machines share."
            )
        put_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "step": step, "files": hashes})
        if not self._in_bucket:
            rename(folder, self.path(step).name)

    @contextmanager
    def _explaining_errors(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError):  # other ranks may be removing it too
                remove(self._scratch(step))
            fix = "Check the network and your access" if self._in_bucket else "Free some space"
            raise RunFailed(
                f"Could not write {self.path(step)}: {error}. The earlier checkpoints are intact. "
                f"{fix} and run the same command again."
            ) from error

    def prune(self, keep: Collection[int]) -> None:
        """A kill in mid-deletion must leave nothing that looks like a checkpoint."""
        unwanted = [step for step in self.steps() if step not in keep]
        for step in unwanted:
            checkpoint = self.path(step)
            if not isinstance(checkpoint, Path):
                delete(checkpoint / MANIFEST)
                delete(checkpoint)
            else:
                _rescue_added_files(checkpoint)
                hidden_name = f".old-{checkpoint.name}{PARTIAL}"
                rename(checkpoint, hidden_name)
                delete(self.folder / hidden_name)
        # s3fs passes over a key that it may not delete, so only a new listing shows whether they have gone.
        left = sorted(set(unwanted) & set(self._begun_steps()))
        if left:
            notice(
                f"Could not delete {self.path(left[0])}, so old checkpoints are piling up ({len(left)} so far). "
                "Grant the right to delete there, or remove them yourself."
            )


def _rescue_added_files(checkpoint: Path) -> None:
    """Move what the user has put into a checkpoint out of it, before it is deleted."""
    try:
        own = {MANIFEST, *json.loads(_manifest_bytes(checkpoint))["files"]}
    except (KeyError, TypeError, ValueError):
        return
    names = [file.relative_to(checkpoint) for file in checkpoint.rglob("*") if not file.is_dir() or file.is_symlink()]
    added = [name for name in names if name.as_posix() not in own and not name.name.startswith(".nfs")]
    kept = checkpoint.with_name(f"kept-from-{checkpoint.name}")
    for name in added:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (checkpoint / name).rename(kept / name)
    if added:
        notice(f"{checkpoint} is deleted. The files that were added to it are now in {kept}.")


def damage(checkpoint: Folder, share: slice = slice(None)) -> str | None:
    """What is wrong with it, or with a share of its files. Loading alone would pass over a flipped bit."""
    try:
        manifest = json.loads(_manifest_bytes(checkpoint))
        hashes = dict(manifest["files"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return f"The checkpoint {checkpoint} is damaged: {MANIFEST} is missing or unreadable."
    check_format(manifest, FORMAT_VERSION, checkpoint)
    for name in sorted(hashes)[share]:
        if not exists(checkpoint / name):
            return f"The checkpoint {checkpoint} is damaged: {name} is missing."
        if _hash(checkpoint / name) != hashes[name]:
            return f"The checkpoint {checkpoint} is damaged: {name} does not match its hash."
    return None


def damage_on_any_rank(checkpoint: Folder) -> str | None:
    """All ranks call it, and share the work of hashing."""
    share = slice(collectives.rank(), None, collectives.ranks())
    for problem in collectives.on_every_rank(partial(damage, checkpoint, share)):
        if problem is not None:
            return problem
    return None


def _manifest_bytes(checkpoint: Folder) -> bytes:
    """Empty if the file is missing or the disk cannot read it."""
    try:
        with store_errors(checkpoint):
            return (checkpoint / MANIFEST).read_bytes()
    except FileNotFoundError:
        return b""
    except OSError:
        if isinstance(checkpoint, Path):
            return b""
        raise  # the network's fault, for which a sound checkpoint must not be set aside


def _hash(file: Folder) -> str:
    block_bytes = 2**20 if isinstance(file, Path) else 2**25  # a bucket is slow to answer each request
    sha256 = hashlib.sha256()
    with store_errors(file), file.open("rb") as stream:
        while block := stream.read(block_bytes):
            sha256.update(block)
    return sha256.hexdigest()
