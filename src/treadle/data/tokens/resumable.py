"""A token store that is written across kills: it saves how far it has come, and is cut back to there when reopened."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from treadle.data.read.tally import Tally
from treadle.data.tokens.store_writer import DOCUMENT_DTYPE, SCAN_TOKENS, StoreWriter
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.storage.files import read_json, write_json

PROGRESS = "progress.json"


def saved_progress(folder: Path) -> dict[str, Any]:
    """The store's manifest at its last save, with what was given to `save`. Empty if there is nothing to go on from."""
    try:
        progress = read_json(folder / PROGRESS)
        if all(size == 0 or (folder / name).stat().st_size >= size for name, size in file_sizes(progress).items()):
            return progress
    except (InputError, OSError, KeyError):
        pass
    return {}


def file_sizes(manifest: Mapping[str, Any]) -> dict[str, int]:
    """By name, the bytes that each of a store's files must have."""
    columns = {"tokens": (manifest["dtype"], "tokens"), "ends": (DOCUMENT_DTYPE, "documents")}
    columns |= manifest.get("columns", {})
    return {f"{name}.bin": manifest[counted] * np.dtype(dtype).itemsize for name, (dtype, counted) in columns.items()}


class ResumableWriter(StoreWriter):
    """Get one from `resuming_store`."""

    def __init__(
        self, folder: Path, files: Sequence[str], numbers: range, tokenizer: Tokenizer | None, closing: ExitStack
    ) -> None:
        super().__init__(folder, (), tokenizer, closing)
        self.file_numbers = {files[number]: number for number in numbers}
        self.tally = Tally(files)
        self.progress = saved_progress(folder)
        sizes = file_sizes(self.progress or self.manifest())
        for file in folder.glob("*.bin"):
            if file.name not in sizes:
                file.unlink()
        for name, size in sizes.items():
            (folder / name).touch()
            os.truncate(folder / name, size)
        if self.progress:
            self._add_counts(self.progress)

    def save(self, **progress: Any) -> None:
        """Make all that has been written survive a kill. `progress` is given back when the store is reopened."""
        for output in self._outputs.values():
            output.flush()
            os.fsync(output.fileno())
        write_json(self._folder / PROGRESS, self.manifest() | progress)

    def append_store(self, folder: Path) -> None:
        """The result is what one writer would have made of the records of both."""
        other = saved_progress(folder)
        columns = other.get("columns", {})
        if "trained" in columns and "trained" not in self.columns:
            self.train_all(self.token_count)
        elif "trained" in self.columns and "trained" not in columns:
            self.train_all(other["tokens"])
        for name in ("tokens", *columns):
            with (folder / f"{name}.bin").open("rb") as file:
                shutil.copyfileobj(file, self._output(name))
        with (folder / "ends.bin").open("rb") as file:
            while block := file.read(SCAN_TOKENS):
                ends = np.frombuffer(block, DOCUMENT_DTYPE) + self.token_count
                self._write("ends", ends.astype(DOCUMENT_DTYPE).tobytes())
        self._add_counts(other)
        self.tally.add(Tally.from_json(other["reading"], self.tally.files))

    def _add_counts(self, manifest: Mapping[str, Any]) -> None:
        self.token_count += manifest["tokens"]
        self.document_count += manifest["documents"]
        self.columns |= manifest.get("columns", {})
        if manifest["largest"][0] > self.largest[0]:
            self.largest = tuple(manifest["largest"])


@contextmanager
def resuming_store(
    folder: Path, files: Sequence[str], numbers: range, tokenizer: Tokenizer | None
) -> Iterator[ResumableWriter]:
    """The records come from the files with these `numbers`."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"), ExitStack() as closing:  # a worker outlives a killed command by a moment
        yield ResumableWriter(folder, files, numbers, tokenizer, closing)
