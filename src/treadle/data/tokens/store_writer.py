"""Writing a token store, which `store` describes and reads. It imports no torch, so that workers start quickly."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from treadle.data.read.records import ReadOptions, Record, read_records
from treadle.data.read.tally import Tally
from treadle.data.tokens.special_text import counting_specials
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.storage.files import write_json

FORMAT_VERSION = 2
"""Version 1 had no columns. A reader of it would pass over a loss mask, and train on every token."""
MANIFEST = "prepared.json"
SCAN_TOKENS = 2**24
DOCUMENT_DTYPE = "<i8"


class StoreWriter:
    """For each document, call `add` once or more and then `end_document`. Get one from `writing_store`."""

    def __init__(self, folder: Path, files: Sequence[str], tokenizer: Tokenizer | None, closing: ExitStack) -> None:
        self.dtype = np.dtype("<u2" if tokenizer is not None and tokenizer.size <= 2**16 else "<u4")
        self.file_numbers = {file: number for number, file in enumerate(files)}
        self.token_count = 0
        self.document_count = 0
        self.largest = (-1, 0, 0)
        """The largest id, the number of its file, and its line."""
        self.columns: dict[str, tuple[str, str]] = {}
        """By name, the type of a value, and whether "tokens" or "documents" have one each."""
        self.list_lengths: dict[str, int] = {}
        self.notes: dict[str, Any] = {}
        self.tally = Tally(files)
        self._tokenizer = tokenizer
        self._folder = folder
        self._closing = closing
        self._outputs: dict[str, BinaryIO] = {}
        self._highest_possible = np.iinfo(self.dtype).max

    def records(self, options: ReadOptions) -> Iterator[Record]:
        """Those of the store's files. What the user must be told of them is stored, to be told at each use."""
        records = read_records(self.tally.files, options, self.tally)
        return counting_specials(records, self._tokenizer, self.tally)

    def add(self, ids: Sequence[int], record: Record, **token_columns: np.ndarray) -> None:
        top = max(ids, default=0)
        if top > self.largest[0]:
            self.largest = (top, self.file_numbers[record.path], record.line)
            if top > self._highest_possible:
                raise InputError(f"{record.place}: the id {top} is outside the vocabulary. Correct that record.")
        self._write("tokens", np.array(ids, self.dtype).tobytes())
        self.token_count += len(ids)
        for name, values in token_columns.items():
            self.columns[name] = (values.dtype.str, "tokens")
            self._write(name, values.tobytes())

    def add_document_ids(self, ids: Sequence[int], record: Record) -> None:
        """Of plain text or ids. The column "trained" begins with the first record that has a mask."""
        trained = record.fields.get("trained")
        if trained is None and "trained" not in self.columns:
            self.add(ids, record)
            return
        if "trained" not in self.columns:
            self.train_all(self.token_count)
        self.add(ids, record, trained=np.ones(len(ids), bool) if trained is None else np.array(trained))

    def train_all(self, count: int) -> None:
        """Extend the column "trained" for so many tokens that came without a mask."""
        for start in range(0, count, SCAN_TOKENS):
            self._write("trained", b"\1" * min(SCAN_TOKENS, count - start))

    def end_document(self, **document_columns: int) -> None:
        self._write("ends", self.token_count.to_bytes(8, "little"))
        self.document_count += 1
        for name, value in document_columns.items():
            self.columns[name] = (DOCUMENT_DTYPE, "documents")
            self._write(name, value.to_bytes(8, "little", signed=True))

    def extend_list(self, name: str, values: Sequence[int]) -> None:
        """A column of any length, for what is neither one value a token nor one a document."""
        self.columns[name] = (DOCUMENT_DTYPE, name)
        self.list_lengths[name] = self.list_lengths.get(name, 0) + len(values)
        self._write(name, np.array(values, DOCUMENT_DTYPE).tobytes())

    def manifest(self) -> dict[str, Any]:
        manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "dtype": self.dtype.str,
            "tokens": self.token_count,
            "documents": self.document_count,
            "largest": self.largest,
            "tokenizer": self._tokenizer.fingerprint if self._tokenizer else None,
            **self.list_lengths,
        }
        if self.columns:
            manifest["columns"] = self.columns
        manifest["reading"] = self.tally.to_json()
        if self.notes:
            manifest["notes"] = self.notes
        return manifest

    def _write(self, name: str, data: bytes) -> None:
        self._output(name).write(data)

    def _output(self, name: str) -> BinaryIO:
        if name not in self._outputs:
            self._outputs[name] = self._closing.enter_context((self._folder / f"{name}.bin").open("ab"))
        return self._outputs[name]


@contextmanager
def writing_store(folder: Path, files: Sequence[str], tokenizer: Tokenizer | None) -> Iterator[StoreWriter]:
    """`files` are those that the records come from."""
    with ExitStack() as closing:
        writer = StoreWriter(folder, files, tokenizer, closing)
        yield writer
    if not writer.token_count:
        raise InputError(f"{files[0]}: the text gives no tokens. Check the file and the tokenizer.")
    write_json(folder / MANIFEST, writer.manifest())
