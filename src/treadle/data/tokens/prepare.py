"""Tokenizing ahead of time, into a folder or an HDF5 file that --data takes as it is."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.sources import Source, is_remote, total_bytes
from treadle.data.tokens.choose import GPT2_TOKENIZER, TokenizerRules, is_learned, learned_for_size, resolve_tokenizer
from treadle.data.tokens.encode import documents
from treadle.data.tokens.store import MANIFEST, write_store
from treadle.data.tokens.token_files import write_hdf5, written_here
from treadle.data.tokens.tokenizer import TEMPLATE_FILE, Tokenizer
from treadle.storage.files import check_destination, holds_only, replacing

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", TEMPLATE_FILE)
WRITE_TOKENS = 1 << 20
_EARLIER = "earlier prepared data"


def prepare_tokens(
    files: Sequence[str],
    out: Path,
    tokenizer_name: str | None,
    options: ReadOptions,
    max_tokens: int | None,
    name_for_size: Callable[[int], str] = learned_for_size,
) -> int:
    """Returns the number of tokens, having stopped after the document that reaches `max_tokens`.

    `name_for_size` names a folder's default tokenizer, for data of so many bytes.
    """
    is_hdf5 = out.suffix.lower() in (".h5", ".hdf5")
    check_destination(out, _EARLIER, written_here if is_hdf5 else _is_prepared_folder)
    files = without_outputs(files, [out, _tokenizer_folder(out)])
    options = replace(options, kinds=("text", "ids"), pieces=True)

    def default(text_files: Sequence[str]) -> str:
        return GPT2_TOKENIZER if is_hdf5 else name_for_size(total_bytes(text_files))

    sources = [Source("data", tuple(files))]
    tokenizer = resolve_tokenizer(tokenizer_name, None, sources, options, TokenizerRules(default=default)).tokenizer
    if is_hdf5:
        return _prepare_hdf5(files, out, tokenizer, options, max_tokens)
    with replacing(out.resolve()) as scratch:
        scratch.mkdir()
        if tokenizer is not None:
            tokenizer.save(scratch)
        return write_store(scratch, files, tokenizer, options, max_tokens)


def without_outputs(files: Sequence[str], outputs: Sequence[Path]) -> Sequence[str]:
    """An output may lie within the input folder, and must not be read when the command is run again."""
    places = {output.resolve() for output in outputs}
    inputs = []
    for file in files:
        path = Path(file).resolve()
        if is_remote(file) or (path not in places and path.parent not in places):
            inputs.append(file)
    return inputs or files


def _is_prepared_folder(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and holds_only(folder, MANIFEST, "tokens.bin", "ends.bin", *TOKENIZER_FILES)


def _is_tokenizer_folder(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() and holds_only(folder, *TOKENIZER_FILES)


def _tokenizer_folder(out: Path) -> Path:
    """Where a learned tokenizer is kept beside an HDF5 file, since its name would not find it again."""
    return out.resolve().with_suffix(".tokenizer")


def _prepare_hdf5(
    files: Sequence[str], out: Path, tokenizer: Tokenizer | None, options: ReadOptions, max_tokens: int | None
) -> int:
    chunks = _chunks(files, tokenizer, options, max_tokens)
    if tokenizer is None:
        return write_hdf5(out, chunks, None, None)
    if is_learned(tokenizer.name):
        folder = _tokenizer_folder(out)
        check_destination(folder, _EARLIER, _is_tokenizer_folder)
        count = write_hdf5(out, chunks, str(folder), tokenizer.eos_id)
        tokenizer.save(folder)
        return count
    name = tokenizer.name
    if name != "bytes" and Path(name).exists():
        name = os.path.abspath(name)
    return write_hdf5(out, chunks, name, tokenizer.eos_id)


def _chunks(
    files: Sequence[str], tokenizer: Tokenizer | None, options: ReadOptions, max_tokens: int | None
) -> Iterator[np.ndarray]:
    chunk: list[int] = []
    count = 0
    for ids, ends_document, _ in documents(read_records(files, options), tokenizer):
        chunk += ids
        count += len(ids)
        if ends_document and max_tokens is not None and count >= max_tokens:
            break
        if len(chunk) >= WRITE_TOKENS:
            yield np.array(chunk, np.int32)
            chunk = []
    yield np.array(chunk, np.int32)
