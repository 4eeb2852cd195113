"""Documents as one long array of ids on disk: tokenized on all cores, mapped rather than loaded, cached by content."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.read.records import ReadOptions, Record, read_records
from treadle.data.read.sources import Source, fingerprint, local_copy
from treadle.data.tokens.token_files import is_token_file, open_token_file
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.storage.cache import cached, digest
from treadle.storage.files import check_format, read_json, write_json

FORMAT_VERSION = 1
MANIFEST = "prepared.json"
PIECE_CHARACTERS = 2**14
BATCH_CHARACTERS = 2**20
SCAN_TOKENS = 2**24
_BETWEEN_WORDS = re.compile(r"(?<=\S)\s{1,16}(?=\S)")

Pieces = list[tuple[str | list[int], bool, Record]]


@dataclass(frozen=True, kw_only=True)
class Tokens:
    ids: Any
    """Has a length, and slices to numpy arrays."""
    ends: np.ndarray | None = None
    """Where each document stops. Without it, documents stop after `eos_id`."""
    eos_id: int | None = None
    place: str
    content: str
    """A hash of the files that the ids came from."""
    largest: tuple[int, str]
    """The largest id, and where it is."""

    def ends_within(self, start: int, stop: int) -> np.ndarray:
        """The ends e with start < e <= stop."""
        if self.ends is not None:
            return self.ends[slice(*np.searchsorted(self.ends, [start, stop], side="right"))]
        return start + 1 + np.flatnonzero(self.ids[start:stop] == (-1 if self.eos_id is None else self.eos_id))

    def check_vocabulary(self, size: int) -> None:
        if self.largest[0] >= size:
            raise InputError(
                f"{self.largest[1]}: the id {self.largest[0]} is outside the model's vocabulary of {size}. "
                "Use the model or tokenizer that the ids were made for, or raise --model.vocab-size."
            )


def prepared_folders(source: Source) -> list[Path]:
    return [Path(file).parent for file in source.files if Path(file).name == MANIFEST]


def record_files(source: Source) -> list[str]:
    """Those that are read as records: neither flat token files nor part of a prepared folder."""
    folders = prepared_folders(source)
    return [file for file in source.files if Path(file).parent not in folders and not is_token_file(file)]


def open_source(source: Source, tokenizer: Tokenizer | None, options: ReadOptions) -> list[Tokens]:
    """A part for each prepared folder and flat token file, and one for all the other files."""
    folders, others = prepared_folders(source), record_files(source)
    flat = [file for file in source.files if Path(file).parent not in folders and is_token_file(file)]
    parts = [_open_prepared(folder, tokenizer) for folder in folders] + [_open_flat(f, tokenizer) for f in flat]
    if others:
        options = replace(options, kinds=("text", "ids"), pieces=True)
        content = digest(fingerprint(others), options.columns, options.encoding)
        key = digest(FORMAT_VERSION, content, tokenizer and tokenizer.fingerprint, options)
        folder = cached("tokens", key, lambda into: write_store(into, others, tokenizer, options))
        parts.append(_open_store(folder, content, others))
    return parts


def documents(records: Iterable[Record], tokenizer: Tokenizer | None) -> Iterator[tuple[list[int], bool, Record]]:
    """Runs of ids in order, each with whether it ends its document, and its record."""
    begins = True
    for batch, encoded in _encoded(_batches(_pieces(records, tokenizer)), tokenizer):
        for piece, ends, record in batch:
            if isinstance(piece, str):
                assert tokenizer is not None
                closing = [tokenizer.eos_id] if ends and tokenizer.eos_id is not None else []
                piece = tokenizer.start_ids * begins + next(encoded) + closing
            yield piece, ends, record
            begins = ends


def write_store(
    folder: Path, files: Sequence[str], tokenizer: Tokenizer | None, options: ReadOptions, max_tokens: int | None = None
) -> dict[str, Any]:
    """Writes tokens.bin, ends.bin and the manifest, which it returns. The document that reaches the limit is last."""
    dtype = np.dtype("<u2" if tokenizer is not None and tokenizer.size <= 2**16 else "<u4")
    count, document_count, largest = 0, 0, (-1, 0, 0)
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "ends.bin").open("wb") as ends:
        for ids, ends_document, record in documents(read_records(files, options), tokenizer):
            if (top := max(ids, default=0)) > largest[0]:
                largest = (top, files.index(record.path), record.line)
                if top > np.iinfo(dtype).max:
                    raise InputError(f"{record.place}: the id {top} is outside the vocabulary. Correct that record.")
            tokens.write(np.array(ids, dtype).tobytes())
            count += len(ids)
            if ends_document:
                ends.write(count.to_bytes(8, "little"))
                document_count += 1
                if max_tokens is not None and count >= max_tokens:
                    break
    if not count:
        raise InputError(f"{files[0]}: the text gives no tokens. Check the file and the tokenizer.")
    manifest = {"format_version": FORMAT_VERSION, "dtype": dtype.str, "tokens": count, "documents": document_count}
    manifest |= {"largest": largest, "tokenizer": tokenizer and tokenizer.fingerprint}
    write_json(folder / MANIFEST, manifest)
    return manifest


def _pieces(records: Iterable[Record], tokenizer: Tokenizer | None) -> Iterator[tuple[str | list[int], bool, Record]]:
    """Long texts in pieces, so that one document keeps all cores busy and need not fit in memory."""
    text = ""
    for record in records:
        if record.kind == "ids":
            yield record.fields["input_ids"], True, record
            continue
        if tokenizer is None:
            raise InputError(f"{record.place} is text, and there is no tokenizer. Name one with --tokenizer.")
        text, start = text + record.fields["text"], 0
        while (cut := _safe_cut(text, start + PIECE_CHARACTERS, tokenizer)) is not None:
            yield text[start:cut], False, record
            start = cut
        text = text[start:]
        if not record.continues:
            yield text, True, record
            text = ""


def _safe_cut(text: str, after: int, tokenizer: Tokenizer) -> int | None:
    """A place between words where cutting changes no id. Tokenizers differ in that, so it is tried, not assumed."""
    reach = 48
    for _, gap in zip(range(8), _BETWEEN_WORDS.finditer(text, after, len(text) - reach), strict=False):
        for cut in gap.span():
            left, right = text[cut - reach : cut], text[cut : cut + reach]
            if tokenizer.encode(left) + tokenizer.encode(right) == tokenizer.encode(left + right):
                return cut
    return None


def _batches(pieces: Iterable[tuple[Any, bool, Record]]) -> Iterator[Pieces]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0])
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _encoded(batches: Iterable[Pieces], tokenizer: Tokenizer | None) -> Iterator[tuple[Pieces, Iterator[list[int]]]]:
    """Each batch with the ids of its texts. The library works on the next one while Python reads and writes."""

    def encode(batch: Pieces) -> tuple[Pieces, Iterator[list[int]]]:
        texts = [piece for piece, _, _ in batch if isinstance(piece, str)]
        return batch, iter(tokenizer.encode_many(texts) if tokenizer else ())

    with ThreadPoolExecutor(2, "tokenize") as threads:
        pending: deque[Future] = deque()
        for batch in batches:
            pending.append(threads.submit(encode, batch))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _open_store(folder: Path, key: str, files: Sequence[str] = ()) -> Tokens:
    manifest = read_json(folder / MANIFEST)
    check_format(manifest, FORMAT_VERSION, folder)
    if missing := {"dtype", "tokens", "documents", "largest"} - manifest.keys():
        raise InputError(f"{folder / MANIFEST} lacks {min(missing)!r}. Delete {folder} and prepare the data again.")
    arrays = []
    for name, dtype, count in (("tokens", manifest["dtype"], "tokens"), ("ends", "<i8", "documents")):
        file = folder / f"{name}.bin"
        if not file.exists() or file.stat().st_size != manifest[count] * np.dtype(dtype).itemsize:
            raise InputError(f"{file} is missing or cut off. Delete {folder} and prepare the data again.")
        arrays.append(np.asarray(np.memmap(file, dtype, mode="r")))
    top, file_number, line = manifest["largest"]
    place = str(folder) if not files else files[0] + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    top_place = f"{files[file_number]}, line {line}" if files else place
    return Tokens(ids=arrays[0], ends=arrays[1], place=place, content=key, largest=(top, top_place))


def _open_prepared(folder: Path, tokenizer: Tokenizer | None) -> Tokens:
    made_with = read_json(folder / MANIFEST).get("tokenizer")
    if made_with and tokenizer is not None and made_with != tokenizer.fingerprint:
        raise InputError(f"{folder} was prepared with another tokenizer than {tokenizer.name}. Prepare it again.")
    tokens = _open_store(folder, "")
    return replace(tokens, content=fingerprint([str(folder / "tokens.bin"), str(folder / "ends.bin")]))


def _open_flat(path: str, tokenizer: Tokenizer | None) -> Tokens:
    file, key = open_token_file(str(local_copy(path))), fingerprint([path])

    def scan(into: Path) -> None:
        largest = (-1, 0)
        for start in range(0, len(file.tokens), SCAN_TOKENS):
            ids = file.tokens[start : start + SCAN_TOKENS]
            if ids.min() < 0:
                raise InputError(
                    f"{path}, token {start + ids.argmin()}: the id {ids.min()} is negative. Write it anew."
                )
            largest = max(largest, (int(ids.max()), start + int(ids.argmax())))
        write_json(into / "scan.json", {"largest": largest})

    top, index = read_json(cached("scans", key, scan) / "scan.json")["largest"]
    eos_id = file.eos_id if file.eos_id is not None or tokenizer is None else tokenizer.eos_id
    return Tokens(ids=file.tokens, eos_id=eos_id, place=path, content=key, largest=(top, f"{path}, token {index}"))
