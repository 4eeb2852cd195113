"""Tokenizing ahead of time, into a folder or an HDF5 file that --data takes as it is."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.sources import Source, is_remote, total_bytes
from treadle.data.read.tally import Tally
from treadle.data.tokens.choose import GPT2_TOKENIZER, TokenizerRules, is_learned, learned_for_size, resolve_tokenizer
from treadle.data.tokens.encode import documents
from treadle.data.tokens.special_text import counting_specials
from treadle.data.tokens.store import write_store
from treadle.data.tokens.store_writer import MANIFEST
from treadle.data.tokens.token_files import tokenizer_folder, vocabulary_digest, write_hdf5, written_here
from treadle.data.tokens.tokenizer import TEMPLATE_FILE, Tokenizer
from treadle.errors import InputError
from treadle.storage.outputs import check_folder, writing_file, writing_folder, written_files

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
    options = replace(options, kinds=("text", "ids"), pieces=True)

    def default(text_files: Sequence[str]) -> str:
        return GPT2_TOKENIZER if is_hdf5 else name_for_size(total_bytes(text_files))

    def choose_tokenizer(inputs: Sequence[str]) -> Tokenizer | None:
        sources = [Source("data", tuple(inputs), options.split)]
        return resolve_tokenizer(tokenizer_name, None, sources, options, TokenizerRules(default=default)).tokenizer

    if is_hdf5:
        files = without_outputs(files, [out, *tokenizer_folder(out).glob("*")])
        with writing_file(out, _EARLIER, written_here) as scratch:
            return _prepare_hdf5(files, out, scratch, choose_tokenizer(files), options, max_tokens)

    check_folder(out, _EARLIER, lambda folder: (folder / MANIFEST).exists())
    files = without_outputs(files, [out / name for name in written_files(out, _prepared_by_release)])
    with writing_folder(out, _prepared_by_release, inputs=files) as scratch:
        tokenizer = choose_tokenizer(files)
        if tokenizer is not None:
            tokenizer.save(scratch)
        written = write_store(scratch, files, tokenizer, options, max_tokens)
    written.tally.report()
    return written.token_count


def without_outputs(files: Sequence[str], outputs: Iterable[Path]) -> Sequence[str]:
    """An output may lie within the input folder, and must not be read when the command is run again."""
    places = {output.resolve() for output in outputs}
    inputs = [file for file in files if is_remote(file) or Path(file).resolve() not in places]
    if not inputs:
        raise InputError(f"{files[0]} is what this command writes, so it cannot be its input. Give another --out.")
    return inputs


def _prepared_by_release(folder: Path) -> list[Path]:
    if not (folder / MANIFEST).exists():
        return []
    return [folder / name for name in (MANIFEST, "tokens.bin", "ends.bin", *TOKENIZER_FILES)]


def _prepare_hdf5(
    files: Sequence[str],
    out: Path,
    scratch: Path,
    tokenizer: Tokenizer | None,
    options: ReadOptions,
    max_tokens: int | None,
) -> int:
    """A tokenizer that its name might not find again, because it is learned or local, is kept beside the file."""
    chunks = _chunks(files, tokenizer, options, max_tokens)
    if tokenizer is None:
        return write_hdf5(scratch, chunks, None, None)
    vocabulary = vocabulary_digest(tokenizer)
    is_local = tokenizer.name != "bytes" and Path(tokenizer.name).exists()
    if not is_local and not is_learned(tokenizer.name):
        return write_hdf5(scratch, chunks, tokenizer.name, tokenizer.eos_id, vocabulary)

    def kept_by_release(folder: Path) -> list[Path]:
        return [folder / name for name in TOKENIZER_FILES] if out.exists() else []

    folder = tokenizer_folder(out)
    check_folder(folder, _EARLIER, lambda place: (place / "tokenizer.json").exists())
    with writing_folder(folder, kept_by_release) as copy:
        tokenizer.save(copy)
        return write_hdf5(scratch, chunks, str(folder), tokenizer.eos_id, vocabulary)


def _chunks(
    files: Sequence[str], tokenizer: Tokenizer | None, options: ReadOptions, max_tokens: int | None
) -> Iterator[np.ndarray]:
    chunk: list[int] = []
    count = 0
    tally = Tally()
    records = counting_specials(read_records(files, options, tally), tokenizer, tally)
    for ids, ends_document, record in documents(records, tokenizer, options.special_ids):
        if "trained" in record.fields:
            raise InputError(f"{record.place} has a loss mask, which an HDF5 file cannot hold. Make --out a folder.")
        chunk += ids
        count += len(ids)
        if ends_document and max_tokens is not None and count >= max_tokens:
            break
        if len(chunk) >= WRITE_TOKENS:
            yield np.array(chunk, np.int32)
            chunk = []
    tally.report()
    yield np.array(chunk, np.int32)
