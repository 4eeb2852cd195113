"""The run folder: whose it is, and the files that describe the run."""

import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from treadle import collectives
from treadle.errors import InputError, SettingsError
from treadle.job import Job
from treadle.ops import device as devices
from treadle.run.config_file import to_toml
from treadle.run.progress import Progress, main_result
from treadle.settings.values import flatten
from treadle.storage.files import PARTIAL, check_format, read_json, write_json, write_text
from treadle.storage.remote import Folder, locate_folder, names_in, put_json

FORMAT_VERSION = 1
OWNER = "run.json"
"""Says whose checkpoints a place outside the run folder holds."""
_LOCK = ".lock"
_SECRET = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@\"\\]+(?=@)|(?<=[?&])[\w-]+=[^&\s\"\\]+")


def definition(job: Job) -> dict[str, Any]:
    """All that decides the weights: not the layout, the paths or the logging."""
    settings = {key: value for key, value in flatten(job.settings).items() if job.settings.defines_run(key)}
    contents = {f"{key} (by content)": value for key, value in job.fingerprints.items()}
    return json.loads(_SECRET.sub("***", json.dumps(settings | contents)))


class RunFolder:
    def __init__(self, path: Path, job: Job) -> None:
        self.path, self.job = path, job
        self.checkpoints = locate_folder(job.settings.checkpoints or path / "checkpoints")
        self._lock = FileLock(path / _LOCK, timeout=0)

    def check_together(self) -> None:
        """On all ranks. Only the first needs the run folder, so machines need share no disk but the checkpoints'."""
        collectives.on_first_rank(self.check)
        self.checkpoints, first = collectives.on_first_rank(lambda: (self.checkpoints, definition(self.job)))
        if differing := [key for key, value in definition(self.job).items() if first.get(key) != value]:
            raise InputError(
                f"Rank {collectives.rank()} and rank 0 differ in {differing[0]}. "
                "Give every machine the same command and the same files."
            )

    def check(self) -> None:
        """Refuse a folder that is not this run's. It changes nothing."""
        record = self.path / "record.json"
        if self.path.is_file():
            raise InputError(f"--out {self.path} is a file. Give a folder.")
        if record.exists():
            self._check_definition(record, self.path, "--out")
            self._follow(locate_folder(read_json(record).get("checkpoints") or self.path / "checkpoints"))
        elif others := sorted(p.name for p in self.path.glob("*") if p.name != _LOCK and not p.name.endswith(PARTIAL)):
            raise InputError(f"{self.path} holds {others[0]} and is not a run folder. Give another --out.")
        if self._elsewhere():
            with self._reaching_checkpoints():
                self._check_owner(resuming=record.exists())

    def _check_owner(self, resuming: bool) -> None:
        """Another run's checkpoints would be resumed from, and then pruned."""
        place = self.checkpoints
        records = [place / OWNER]
        if isinstance(place, Path) and place.name == "checkpoints":
            records.append(place.parent / "record.json")
        if found := next((record for record in records if record.exists()), None):
            self._check_definition(found, place, "--checkpoints")
        elif _has_checkpoints(place) and not resuming:
            raise InputError(f"{place} holds checkpoints of an unknown run. Give another --checkpoints.")

    def _follow(self, before: Folder) -> None:
        """To look for a run's checkpoints in the wrong place would silently start it again."""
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

    def _check_definition(self, record: Any, place: Folder, flag: str) -> None:
        stored = read_json(record)
        check_format(stored, FORMAT_VERSION, record)
        before, now = stored.get("definition", {}), definition(self.job)
        # A setting that only one side has came with another version of treadle. A fingerprint did not.
        keys = [key for key in {**before, **now} if (key in before and key in now) or key.endswith("(by content)")]
        changes = [
            f"  {k}: {_brief(before.get(k))} -> {_brief(now.get(k))}" for k in keys if before.get(k) != now.get(k)
        ]
        if changes:
            raise SettingsError(
                f"{place} holds a run that is defined otherwise:\n" + "\n".join(changes) + "\nRestore these to "
                f"resume it. For a new run give another {flag}, and add --init {place} to start from its weights."
            )

    def finished(self) -> dict[str, Any] | None:
        """The summary, if there is nothing left to do."""
        file = self.path / "summary.json"
        summary = read_json(file) if file.exists() and (self.path / "model").exists() else {}
        return summary if summary.get("status") == "done" else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """The lock is the operating system's, so it goes with a process that is killed."""
        try:
            collectives.on_first_rank(self._claim)
            yield
        finally:
            self._lock.release()

    def check_free(self) -> None:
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
                put_json(
                    self.checkpoints / OWNER, {"format_version": FORMAT_VERSION, "definition": definition(self.job)}
                )
        write_text(self.path / "record.json", _SECRET.sub("***", json.dumps(self._record(), indent=2)) + "\n")
        write_text(self.path / "config.toml", _SECRET.sub("***", to_toml(self.job.settings)))
        (self.path / "summary.json").unlink(missing_ok=True)

    def _elsewhere(self) -> str | None:
        return None if self.checkpoints == (self.path / "checkpoints").absolute() else str(self.checkpoints)

    def _record(self) -> dict[str, Any]:
        job, device = self.job, devices.choose(self.job.settings.device)
        packages = ("treadle", "torch", "numpy", "tokenizers", "safetensors")
        return {
            "format_version": FORMAT_VERSION,
            "command": json.loads(os.environ.get("TREADLE_COMMAND", "null")) or sys.argv,
            "versions": {"python": platform.python_version()} | {p: importlib.metadata.version(p) for p in packages},
            "source": _source(),
            "hardware": {"device": devices.describe(device), "ranks": collectives.ranks(), "cores": os.cpu_count()},
            "fingerprints": dict(job.fingerprints),
            "data": dict(job.facts),
            "checkpoints": self._elsewhere(),
            "given": sorted(job.settings.given),
            "definition": definition(job),
        }

    def write_summary(self, status: str, progress: Progress, device: torch.device) -> dict[str, Any]:
        job = self.job
        # Of the weights in model/.
        results = progress.best_results if job.settings.tracks_best else progress.results
        summary = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "steps": progress.step,
            "tokens": progress.tokens,
            "flops": progress.flops,
            "budget": progress.flops - 6 * _head_size(job) * progress.tokens,
            "parameters": job.model.parameter_count(),
            "active_parameters": job.model.active_parameter_count(),
            "train_seconds": progress.train_seconds,
            "tokens_per_s": statistics.median(progress.recent_rates or [0]),
            "peak_memory_mb": max(collectives.gather(devices.peak_memory_mb(device))),
            "eval": main_result(results) or None,
            "evaluations": results,
            "first_eval": main_result(progress.first_results) or None,
            "best_step": progress.best_step,
            "stopped_early": status == "done" and progress.step < job.steps,
        }
        if collectives.rank() == 0:
            write_json(self.path / "summary.json", summary)
        return summary


def _has_checkpoints(folder: Folder) -> bool:
    return any(name.startswith("step-") for name in names_in(folder))


def _head_size(job: Job) -> int:
    try:
        return job.model.head().weight.numel()
    except NotImplementedError:  # a model of the user's own, whose objective needs none
        return 0


def _brief(value: object) -> str:
    return value[:12] if isinstance(value, str) and re.fullmatch("[0-9a-f]{32,}", value) else json.dumps(value)


def _source() -> dict[str, str] | None:
    """treadle's own revision and local changes, if it runs from a checkout."""
    package = Path(__file__).resolve().parents[1]
    if not (package.parents[1] / ".git").exists() or package.parent.name != "src":
        return None
    try:
        revision, diff = (
            subprocess.run(["git", *words], cwd=package, capture_output=True, check=True).stdout.decode(
                errors="replace"
            )
            for words in (["rev-parse", "HEAD"], ["--no-optional-locks", "diff", "HEAD", "--", "."])
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return {"revision": revision.strip(), "diff": diff}
