"""The run folder: whose it is, and the files that describe the run."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from treadle import collectives
from treadle.errors import InputError, RunFailed, SettingsError
from treadle.job import Job
from treadle.redaction import values_without_secrets, without_secrets
from treadle.run import log
from treadle.run.config_file import CONFIG, code_keys, to_toml
from treadle.run.liveness import LOCK, LOCK_SECONDS
from treadle.run.own_code import with_code_fingerprint
from treadle.run.provenance import make_record
from treadle.run.record import (
    BY_CONTENT,
    MODEL,
    OWNER,
    RECORD,
    SUMMARY,
    by_content,
    definition,
    differences,
    read_record,
    read_summary,
)
from treadle.settings.fork import TOKENIZER, Fork
from treadle.settings.migration import SETTINGS_VERSION
from treadle.settings.recipe_file import recipe_file_of
from treadle.settings.run import Settings
from treadle.storage.files import PARTIAL, check_is_utf8, read_json, replacing, write_json, write_text
from treadle.storage.remote import Folder, delete, get_json, locate_folder, names_in, put_json


class RunFolder:
    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self.job = with_code_fingerprint(job)
        self.checkpoints = locate_folder(job.settings.checkpoints or path / "checkpoints")
        self._lock = FileLock(path / LOCK, timeout=LOCK_SECONDS)
        self._holder = uuid.uuid4().hex

    def check_together(self) -> None:
        """Check the folder on rank 0, and that every rank has the same job.

        Only rank 0 uses the run folder, so machines need to share only the place of the checkpoints.
        """
        collectives.on_first_rank(self.check)
        own = definition(self.job)
        self.checkpoints, first = collectives.on_first_rank(lambda: (self.checkpoints, own))
        # Paths may differ from machine to machine, and one's own code may hold the number of its rank.
        differing = [key for key in by_content(own) if first.get(key) != own[key] and key != "code" + BY_CONTENT]
        if differing:
            raise InputError(
                f"Rank {collectives.rank()} and rank 0 differ in {differing[0]}. "
                "Give every machine the same command and the same files."
            )

    def check(self) -> None:
        """Refuse a folder that is not this run's. It changes nothing."""
        check_is_utf8(self.path)
        record = self.path / RECORD
        if self.path.is_file():
            raise InputError(f"--out {self.path} is a file. Give a folder.")
        if record.exists():
            self._check_definition(record, self.path, "--out")
            self._follow_checkpoints(locate_folder(read_json(record).get("checkpoints") or self.path / "checkpoints"))
        else:
            self._check_empty()
        if self._elsewhere():
            with self._reaching_checkpoints():
                self._check_owner(resuming=record.exists())

    def _check_empty(self) -> None:
        for path in sorted(self.path.glob("*")):
            if path.name != LOCK and not path.name.endswith(PARTIAL):  # which a start that was killed leaves
                raise InputError(f"{self.path} holds {path.name} and is not a run folder. Give another --out.")

    def _check_owner(self, resuming: bool) -> None:
        """Refuse a place that holds another run's checkpoints, which would be resumed from and then deleted."""
        place = self.checkpoints
        records = [place / OWNER]
        if isinstance(place, Path) and place.name == "checkpoints":
            records.append(place.parent / RECORD)
        for record in records:
            if record.exists():
                self._check_definition(record, place, "--checkpoints")
                return
        if _has_checkpoints(place) and not resuming:
            raise InputError(f"{place} holds checkpoints of an unknown run. Give another --checkpoints.")

    def _follow_checkpoints(self, before: Folder) -> None:
        """Use the place where the checkpoints were `before`. Looking in an empty one would start the run again."""
        if not self.job.settings.checkpoints:
            self.checkpoints = before
        with self._reaching_checkpoints():
            if before != self.checkpoints and _has_checkpoints(before) and not _has_checkpoints(self.checkpoints):
                raise SettingsError(
                    f"The checkpoints of {self.path} are in {before}, and {self.checkpoints} has none. "
                    "Copy them there, or leave out --checkpoints."
                )

    @contextmanager
    def _reaching_checkpoints(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot keep checkpoints in {self.checkpoints}: {error}. Check --checkpoints and your access."
            ) from error

    def _check_definition(self, record: Folder, place: Folder, flag: str) -> None:
        changes = differences(read_record(record)["definition"], definition(self.job))
        if changes:
            raise SettingsError(
                f"{place} holds a run that is defined otherwise:\n" + "\n".join(changes) + "\nRestore these to "
                f"resume it. For a new run give another {flag}, and add --from {place} to go on with its weights, "
                "optimizer state and place in the data, or --init for its weights alone."
            )

    def finished(self) -> dict[str, Any] | None:
        """The summary, if there is nothing left to do."""
        summary = read_summary(self.path)
        is_finished = summary.get("status") == "done" and (self.path / MODEL).exists()
        return summary if is_finished else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder for this process, and write record.json and config.toml."""
        try:
            collectives.on_first_rank(self._claim)
            yield
        finally:
            self._lock.release()

    def check_free(self) -> None:
        """Refuse a folder in which another process is training."""
        if self.path.exists():
            self._acquire()
            self._lock.release()

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise InputError(f"Another process is training in {self.path}. Stop it, or give another --out.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Give another --out.") from error

    def _claim(self) -> None:
        self._acquire()
        self.check()
        if self._elsewhere():  # also shows, before any work is done, that the place can be written to
            with self._reaching_checkpoints():
                owner = {"format_version": SETTINGS_VERSION, "definition": definition(self.job)}
                put_json(self.checkpoints / OWNER, owner | {"holder": self._holder, "run": str(self.path.resolve())})
                delete(self.checkpoints / SUMMARY)
        record = make_record(self.job, self._given(), self._elsewhere())
        record |= code_keys(self.job.settings, self.job.program)
        write_text(self.path / RECORD, json.dumps(values_without_secrets(record), indent=2) + "\n")
        write_text(self.path / CONFIG, without_secrets(to_toml(self._with_own_tokenizer(), self.job.program)))
        file = recipe_file_of(self.job.settings)
        if file is not None:
            write_text(self.path / file.path.name, file.text)
        (self.path / SUMMARY).unlink(missing_ok=True)
        log.write_to(self.path)

    def _with_own_tokenizer(self) -> Settings:
        """A branch keeps a copy of the tokenizer that its parent learned, as the parent may be deleted."""
        settings = self.job.settings
        fork = Fork.of(settings)
        if fork is None or fork.tokenizer is None or self.job.tokenizer is None:
            return settings
        own = self.path / TOKENIZER
        if not own.exists():
            with replacing(own) as scratch:
                scratch.mkdir()
                self.job.tokenizer.save(scratch)
        return replace(settings, tokenizer=str(own.resolve()))

    def record_execution(self, execution: dict[str, Any]) -> None:
        if collectives.rank() == 0:
            write_json(self.path / RECORD, read_json(self.path / RECORD) | {"execution": execution})

    def check_still_held(self) -> None:
        """A bucket has no lock. So the process that started last holds the place, and any other stops writing."""
        if self._elsewhere() and get_json(self.checkpoints / OWNER).get("holder") != self._holder:
            raise RunFailed(
                f"Another process has taken over this run in {self.checkpoints}, so this one stops without saving. "
                "To train two copies, give each its own --checkpoints."
            )

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Also beside checkpoints that lie elsewhere, so that they tell by themselves which of them ships."""
        if self._elsewhere():
            self.check_still_held()
            put_json(self.checkpoints / SUMMARY, summary)
        write_json(self.path / SUMMARY, summary)

    def _elsewhere(self) -> str | None:
        """The place of the checkpoints, if it is outside the run folder."""
        if self.checkpoints == (self.path / "checkpoints").absolute():
            return None
        return str(self.checkpoints)

    def _given(self) -> set[str]:
        """The keys that the user chose at any start. On a resume, `settings.given` also has those from the run."""
        settings = self.job.settings
        if not (self.path / RECORD).exists():
            fork = Fork.of(settings)
            return set(settings.given if fork is None else fork.given)
        from_run = {key for key in settings.given if settings.defines_run(key) or key in settings.KEPT_ON_RESUME}
        return set(read_record(self.path / RECORD).get("given", ())) | (settings.given - from_run)


def _has_checkpoints(folder: Folder) -> bool:
    return any(name.startswith("step-") for name in names_in(folder))
