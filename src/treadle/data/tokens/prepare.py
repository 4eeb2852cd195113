"""Tokenizing ahead of time, into a folder or an HDF5 file that --data takes as it is."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.data.read.records import ReadOptions, detect_kind, read_records
from treadle.data.read.sources import Source, is_remote, total_bytes
from treadle.data.tokens.choose import choose_tokenizer
from treadle.data.tokens.store import MANIFEST, documents, write_store
from treadle.data.tokens.token_files import write_hdf5, written_here
from treadle.data.tokens.tokenizer import TEMPLATE_FILE, Tokenizer
from treadle.errors import InputError, SettingsError
from treadle.recipes.pretrain.settings import GPT2_TOKENIZER
from treadle.storage.files import replacing

TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", TEMPLATE_FILE}
WRITE_TOKENS = 1 << 20


def prepare_tokens(
    files: Sequence[str],
    out: Path,
    name: str | None,
    options: ReadOptions,
    limit: int | None,
    own: Callable[[int], str],
) -> int:
    """Returns the number of tokens, having stopped after the document that reaches `limit`.

    `name` is the tokenizer's. Without it, `own` names one for data of so many bytes.
    """
    hdf5, beside = out.suffix.lower() in (".h5", ".hdf5"), out.resolve().with_suffix(".tokenizer")
    if not hdf5:
        _refuse_to_replace(out, {MANIFEST, "tokens.bin", "ends.bin", *TOKENIZER_FILES}, MANIFEST)
    elif out.exists() and not written_here(out):
        raise InputError(f"{out} exists and is not earlier prepared data. Give another --out.")
    # The output may lie within the input folder, and must not be read when the command is run again.
    files = [
        f for f in files if is_remote(f) or not {out.resolve(), beside} & {p := Path(f).resolve(), p.parent}
    ] or files
    options = replace(options, kinds=("text", "ids"), pieces=True)
    if name is None and detect_kind(files[0], options) == "text":
        name = GPT2_TOKENIZER if hdf5 else own(total_bytes(files))
    if name and name.startswith("bpe:") and detect_kind(files[0], options) == "ids":
        raise SettingsError(f"--tokenizer {name} is learned from text, and {files[0]} holds ids. Leave it out.")
    tokenizer = choose_tokenizer(name, [Source("data", tuple(files))], options) if name else None

    if not hdf5:
        with replacing(out.resolve()) as scratch:
            scratch.mkdir()
            if tokenizer is not None:
                tokenizer.save(scratch)
            return write_store(scratch, files, tokenizer, options, limit)["tokens"]
    learned = tokenizer is not None and tokenizer.name.startswith("bpe:")
    if learned:  # its name would not find it again
        _refuse_to_replace(beside, TOKENIZER_FILES, "tokenizer.json")
    name = (
        str(beside) if learned else os.path.abspath(name) if name and name != "bytes" and Path(name).exists() else name
    )
    count = write_hdf5(out, _chunks(files, tokenizer, options, limit), name, tokenizer.eos_id if tokenizer else None)
    if learned and tokenizer is not None:
        tokenizer.save(beside)
    return count


def _refuse_to_replace(folder: Path, own: set[str], sign: str) -> None:
    held = set(os.listdir(folder)) if folder.is_dir() else set()
    if folder.is_file() or (held and not (sign in held and held <= own)):
        raise InputError(f"{folder} exists and holds more than earlier prepared data. Give another --out.")


def _chunks(
    files: Sequence[str], tokenizer: Tokenizer | None, options: ReadOptions, limit: int | None
) -> Iterator[np.ndarray]:
    held: list[int] = []
    count = 0
    for ids, ends_document, _ in documents(read_records(files, options), tokenizer):
        held += ids
        count += len(ids)
        if ends_document and limit is not None and count >= limit:
            break
        if len(held) >= WRITE_TOKENS:
            yield np.array(held, np.int32)
            held = []
    yield np.array(held, np.int32)
