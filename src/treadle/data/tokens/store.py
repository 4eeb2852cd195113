"""The token store: documents as one long array of ids on disk, read as it is needed, and cached by content.

A store is a folder. tokens.bin holds the ids, ends.bin where each document stops, and the manifest their sizes.
Each further column is a file NAME.bin with a value for each token, such as whether it is trained, or for each document,
such as its label. Plain text needs none.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.documents import Extents
from treadle.data.read.records import READER_VERSION, ReadOptions
from treadle.data.read.sources import Source, cache_key, fingerprint
from treadle.data.read.tally import Tally
from treadle.data.threads import open_all
from treadle.data.tokens.encode import documents
from treadle.data.tokens.file_array import FileArray, values_within
from treadle.data.tokens.id_checks import UnscannedIds, largest_in, outside_vocabulary
from treadle.data.tokens.parts import PART_FORMAT_VERSION, Concatenated, group_parts, write_joined_ends
from treadle.data.tokens.store_writer import DOCUMENT_DTYPE, FORMAT_VERSION, MANIFEST, writing_store
from treadle.data.tokens.token_files import is_token_file, megatron_index, open_token_file, vocabulary_digest
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.storage.cache import cached
from treadle.storage.files import check_format, read_json
from treadle.storage.fingerprints import digest
from treadle.storage.outputs import changed_since_written
from treadle.storage.ranges import BucketFile, LocalFile
from treadle.storage.remote import is_remote


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """An open store, or a flat token file."""

    ids: Any
    """Has a length, and slices to numpy arrays."""
    ends: Any = None
    """Likewise, where each document stops. Without it, documents stop after `eos_id`."""
    eos_id: int | None = None
    place: str
    content: str
    """A hash of the files that the ids came from."""
    key: str
    """For caching what is made of these ids. Unlike `content`, it also depends on the tokenizer and the parser."""
    largest: tuple[int, str]
    """The largest id, and where it is."""
    unscanned: UnscannedIds | None = None
    """The ids, if they lie in a bucket. `largest` is then only of the first few."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Those with a value for each token are read in slices, as the ids are. The others are numpy arrays."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What the store's writer had to add, such as the names of labels."""
    tally: Tally = field(default_factory=Tally)
    """What reading its records skipped and left unused."""

    @property
    def is_flat(self) -> bool:
        return self.ends is None

    def ends_within(self, start: int, stop: int) -> np.ndarray:
        """The ends e with start < e <= stop."""
        if self.ends is not None:
            return values_within(self.ends, start, stop)
        if self.eos_id is None:
            return np.empty(0, np.int64)
        return start + 1 + np.flatnonzero(self.ids[start:stop] == self.eos_id)

    def documents(self) -> Extents:
        """With the columns "trained" and "label", where the store has them."""
        if self.ends is None:
            bounds = np.union1d(self.ends_within(0, len(self.ids)), [0, len(self.ids)])
        else:
            bounds = np.append(0, self.ends[:])
        plain = Extents.between(self.ids, bounds)
        return replace(plain, trained=self.columns.get("trained"), labels=self.columns.get("label"))

    def largest_id(self) -> int:
        """Of all the ids. Those in a bucket are read for it, once."""
        if self.unscanned is None:
            return self.largest[0]
        return largest_in(self.unscanned, self.place, self.key)[0]

    def check_vocabulary(self, size: int) -> None:
        """Ids in a bucket are also checked from now on, as they are read."""
        largest_id, place = self.largest
        if largest_id >= size:
            raise outside_vocabulary(largest_id, place, size)
        if self.unscanned is not None:
            self.unscanned.vocab_size = size


def write_store(folder: Path, files: Sequence[str], tokenizer: Tokenizer | None, options: ReadOptions) -> None:
    """A store of plain text or ids."""
    with writing_store(folder, files, tokenizer) as writer:
        for ids, ends_document, record in documents(writer.records(options), tokenizer, options):
            writer.add_document_ids(ids, record)
            if ends_document:
                writer.end_document()


def cached_store(
    files: Sequence[str],
    tokenizer: Tokenizer | None,
    options: ReadOptions,
    write: Callable[[Path], object],
    depends_on: Sequence[object] = (),
) -> Tokens:
    """The store that `write` makes of these files. `depends_on` is whatever else decides what it writes."""
    content = digest(fingerprint(files), options.columns, options.encoding)
    vocabulary = tokenizer.fingerprint if tokenizer else None
    key = digest(FORMAT_VERSION, READER_VERSION, cache_key(files), vocabulary, options, *depends_on)
    store = _open_store(cached("tokens", key, write), content, key, files)
    store.tally.report()
    if store.tally.splits_left or store.tally.stopped_at:  # the files alone do not tell which records these are
        store = replace(store, content=digest(content, options.split, options.limit))
    return store


def prepared_folders(source: Source) -> list[Path]:
    """The folders of the source that `treadle data prepare` wrote."""
    folders = []
    for file in source.files:
        if os.path.basename(file) != MANIFEST:
            continue
        if is_remote(file):
            raise InputError(
                f"{file.rpartition('/')[0]} is a prepared folder, which is read from a disk and not from a bucket. "
                "Copy it to a disk and give that folder, or prepare a single file with --out NAME.h5."
            )
        folders.append(Path(file).parent)
    return folders


def _unprepared_files(source: Source) -> list[str]:
    """Those outside prepared folders, apart from Megatron's indexes."""
    folders = set(prepared_folders(source))
    files = [file for file in source.files if Path(file).parent not in folders]
    indexes = set(map(megatron_index, files))
    return [file for file in files if file not in indexes]


def record_files(source: Source) -> list[str]:
    """Those that are read as records: neither flat token files nor part of a prepared folder."""
    return [file for file in _unprepared_files(source) if not is_token_file(file)]


def open_source(
    source: Source, tokenizer: Tokenizer | None, options: ReadOptions, by_ranges: bool = False
) -> list[Tokens]:
    """Text or ids: a part for each prepared folder and flat token file, and one for all the other files.

    `by_ranges` is as for `open_token_file`. It suits a caller that may never read all of them.
    """
    parts = [_open_parts(folders, tokenizer) for folders in group_parts(prepared_folders(source))]
    flat_files = []
    files = []
    for file in _unprepared_files(source):
        if is_token_file(file):
            flat_files.append(file)
        else:
            files.append(file)
    open_flat = functools.partial(_open_flat, tokenizer=tokenizer, by_ranges=by_ranges)
    parts += open_all(open_flat, flat_files, remote=any(map(is_remote, flat_files)))
    if files:
        options = replace(options.for_source(source), kinds=("text", "ids"), pieces=True)
        parts.append(cached_store(files, tokenizer, options, lambda into: write_store(into, files, tokenizer, options)))
    return parts


def _open_store(folder: Path, content: str, key: str, files: Sequence[str] = ()) -> Tokens:
    """`files` are those that it was written from, if they are known."""
    manifest = read_json(folder / MANIFEST)
    check_format(manifest, PART_FORMAT_VERSION, folder)
    missing = {"dtype", "tokens", "documents", "largest"} - manifest.keys()
    if missing:
        raise InputError(f"{folder / MANIFEST} lacks {min(missing)!r}. Delete {folder} and prepare the data again.")
    ids = _open_column(folder, "tokens", manifest["dtype"], manifest["tokens"])
    ends = _open_column(folder, "ends", DOCUMENT_DTYPE, manifest["documents"])
    columns = {}
    for name, (dtype, counted) in manifest.get("columns", {}).items():
        column = _open_column(folder, name, dtype, manifest[counted])
        columns[name] = column if counted == "tokens" else column[:]

    largest_id, file_number, line = manifest["largest"]
    if files:
        place = files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"
        largest = (largest_id, f"{files[file_number]}, line {line}")
    else:
        place = str(folder)
        largest = (largest_id, place)
    notes = manifest.get("notes", {})
    tally = Tally.from_json(manifest["reading"], files) if files else Tally()
    return Tokens(
        ids=ids,
        ends=ends,
        place=place,
        content=content,
        key=key,
        largest=largest,
        columns=columns,
        notes=notes,
        tally=tally,
    )


def _open_column(folder: Path, name: str, dtype: str, count: int) -> FileArray:
    file = folder / f"{name}.bin"
    if not file.exists() or file.stat().st_size != count * np.dtype(dtype).itemsize:
        raise InputError(f"{file} is missing or cut off. Delete {folder} and prepare the data again.")
    return FileArray(LocalFile(file), dtype)


def _open_parts(folders: Sequence[Path], tokenizer: Tokenizer | None) -> Tokens:
    """The parts of one preparation, as if it had been made whole."""
    parts = [_open_prepared(folder, tokenizer) for folder in folders]
    if len(parts) == 1:
        return parts[0]
    content = digest([part.content for part in parts])
    lengths = [len(part.ids) for part in parts]
    ends = [part.ends for part in parts]
    joined = cached("ends", content, lambda into: write_joined_ends(into / "ends.bin", ends, lengths))
    columns = {}
    if any("trained" in part.columns for part in parts):
        masks = [part.columns.get("trained", np.broadcast_to(True, len(part.ids))) for part in parts]
        columns["trained"] = Concatenated(masks)
    return Tokens(
        ids=Concatenated([part.ids for part in parts]),
        ends=_open_column(joined, "ends", DOCUMENT_DTYPE, sum(map(len, ends))),
        place=str(folders[0].parent),
        content=content,
        key=content,
        largest=max(part.largest for part in parts),
        columns=columns,
    )


def _open_prepared(folder: Path, tokenizer: Tokenizer | None) -> Tokens:
    made_with = read_json(folder / MANIFEST).get("tokenizer")
    if made_with and tokenizer is not None and made_with != tokenizer.fingerprint:
        raise InputError(f"{folder} was prepared with another tokenizer than {tokenizer.name}. Prepare it again.")
    tokens = _open_store(folder, content="", key="")  # first, because it tells what is missing
    names = [f"{name}.bin" for name in ("tokens", "ends", *tokens.columns)]
    damaged = changed_since_written(folder, names)
    if damaged:
        raise InputError(f"{folder / damaged[0]} is not as it was written. Delete {folder} and prepare the data again.")
    content = fingerprint([str(folder / name) for name in names])
    return replace(tokens, content=content, key=content)


def _open_flat(path: str, tokenizer: Tokenizer | None, by_ranges: bool) -> Tokens:
    file = open_token_file(path, by_ranges)
    if file.vocabulary and tokenizer is not None and file.vocabulary != vocabulary_digest(tokenizer):
        raise InputError(f"{path} was prepared with another tokenizer than {tokenizer.name}. Prepare it again.")
    eos_id = file.eos_id
    if eos_id is None and tokenizer is not None:
        eos_id = tokenizer.eos_id
    content = fingerprint([path])
    ids = file.tokens
    # The same bytes are other ids beside another Megatron index.
    key = digest(cache_key([path]), str(ids[:0].dtype))
    if isinstance(ids, FileArray) and isinstance(ids.file, BucketFile):
        unscanned = UnscannedIds(ids.file, ids.dtype, ids.offset, len(ids))
        ids = unscanned
        largest = unscanned.largest_in_head()
    else:
        unscanned = None
        largest = largest_in(ids, path, key)
    return Tokens(ids=ids, eos_id=eos_id, place=path, content=content, key=key, largest=largest, unscanned=unscanned)
