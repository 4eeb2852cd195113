"""Tokenizing ahead of time, into a folder or an HDF5 file that --data takes as it is."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import Source, total_bytes
from treadle.data.read.tally import Tally
from treadle.data.tokens.choose import GPT2_TOKENIZER, TokenizerRules, is_learned, learned_for_size, resolve_tokenizer
from treadle.data.tokens.chunks import Part
from treadle.data.tokens.parts import PART_FORMAT_VERSION
from treadle.data.tokens.preparation import Encoding, Preparation
from treadle.data.tokens.resumable import file_sizes
from treadle.data.tokens.store_writer import MANIFEST
from treadle.data.tokens.token_files import tokenizer_folder, vocabulary_digest, write_hdf5, written_here
from treadle.data.tokens.tokenizer import TEMPLATE_FILE
from treadle.errors import InputError, SettingsError, notice
from treadle.storage.files import link_or_copy, read_json, remove, write_json
from treadle.storage.outputs import check_folder, is_as_written, writing_file, writing_folder, written_files
from treadle.storage.remote import is_remote

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", TEMPLATE_FILE)
WRITE_TOKENS = 1 << 20
_EARLIER = "earlier prepared data"
_PART_FOLDERS = "part-[0-9]*-of-[0-9]*"


def prepare_tokens(
    files: Sequence[str],
    out: Path,
    tokenizer_name: str | None,
    options: ReadOptions,
    max_tokens: int | None = None,
    part: Part | None = None,
) -> int:
    """Returns the number of tokens, having stopped after the document that reaches `max_tokens`.

    A `part` is written to a folder of its own within `out`.
    """
    is_hdf5 = out.suffix.lower() in (".h5", ".hdf5")
    options = replace(options, kinds=("text", "ids"), pieces=True)
    if part is not None and is_hdf5:
        raise SettingsError("--part cannot write a part of an HDF5 file. Make --out a folder.")
    if part is not None and max_tokens is not None:
        raise SettingsError("--part does not go with --max-tokens, which counts across all parts. Name fewer files.")

    def default(text_files: Sequence[str]) -> str:
        return GPT2_TOKENIZER if is_hdf5 else learned_for_size(total_bytes(text_files))

    def plan(inputs: Sequence[str], into: Path) -> Preparation:
        sources = [Source("data", tuple(inputs), options.split)]
        tokenizer = resolve_tokenizer(tokenizer_name, None, sources, options, TokenizerRules(default=default)).tokenizer
        return Preparation(Encoding(tokenizer, options, max_tokens, takes_masks=not is_hdf5), inputs, into, part)

    count: int | None
    if is_hdf5:
        files = without_outputs(files, [out, *tokenizer_folder(out).glob("*")])
        with writing_file(out, _EARLIER, written_here) as scratch:
            preparation = plan(files, out)
            count = _write_hdf5(preparation, out, scratch)
    else:
        if part is not None:
            check_folder(out, f"a folder of the parts of {part.total}", functools.partial(_holds_parts, part.total))
            files = without_outputs(files, out.glob(f"{_PART_FOLDERS}/*"))
            out /= part.folder_name
        check_folder(out, _EARLIER, lambda folder: (folder / MANIFEST).exists())
        files = without_outputs(files, [out / name for name in written_files(out, _prepared_by_release)])
        preparation = plan(files, out)
        count = _count_if_prepared(preparation, out)
        if count is None:
            with writing_folder(out, _prepared_by_release, inputs=files) as scratch:
                count = _write_folder(preparation, part, scratch)
    remove(preparation.work)
    return count


def _holds_parts(total: int, folder: Path) -> bool:
    """True if it holds only parts of `total`. Beside any other preparation, the data would be trained on twice."""
    totals = {other.name.rpartition("-")[2].lstrip("0") for other in folder.glob(_PART_FOLDERS)}
    return totals == {str(total)} and not (folder / MANIFEST).exists()


def _count_if_prepared(preparation: Preparation, out: Path) -> int | None:
    """The number of tokens in `out`, if it already holds the result of this preparation."""
    if not is_as_written(out):
        return None
    manifest = read_json(out / MANIFEST)
    if manifest.get("made_from") != preparation.key:
        return None
    notice(f"{out} is already prepared from these files.")
    Tally.from_json(manifest["reading"], preparation.files).report()
    return manifest["tokens"]


def _write_folder(preparation: Preparation, part: Part | None, scratch: Path) -> int:
    store, manifest = preparation.run()
    for name in file_sizes(manifest):
        link_or_copy(store / name, scratch / name)  # not moved, as a kill would then lose the work
    if preparation.encoding.tokenizer is not None:
        preparation.encoding.tokenizer.save(scratch)
    manifest["made_from"] = preparation.key
    if part is not None:
        manifest["format_version"] = PART_FORMAT_VERSION
        manifest["part"] = {"number": part.number, "of": part.total, "whole": preparation.whole_key}
    write_json(scratch / MANIFEST, manifest)
    return manifest["tokens"]


def without_outputs(files: Sequence[str], outputs: Iterable[Path]) -> Sequence[str]:
    """An output may lie within the input folder, and must not be read when the command is run again."""
    places = {output.resolve() for output in outputs}
    inputs = [file for file in files if is_remote(file) or Path(file).resolve() not in places]
    if not inputs:
        raise InputError(f"{files[0]} is what this command writes, so it cannot be its input. Give another --out.")
    return inputs


def _prepared_by_release(folder: Path) -> list[Path]:
    """The files of a folder that treadle 0.1 prepared, which has no list of them."""
    if not (folder / MANIFEST).exists():
        return []
    return [folder / name for name in (MANIFEST, "tokens.bin", "ends.bin", *TOKENIZER_FILES)]


def _write_hdf5(preparation: Preparation, out: Path, scratch: Path) -> int:
    """A tokenizer that its name might not find again, because it is learned or local, is kept beside the file."""
    chunks = _ids_in_chunks(preparation)
    tokenizer = preparation.encoding.tokenizer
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


def _ids_in_chunks(preparation: Preparation) -> Iterator[np.ndarray]:
    store, manifest = preparation.run()
    with (store / "tokens.bin").open("rb") as file:
        while len(ids := np.fromfile(file, manifest["dtype"], WRITE_TOKENS)):
            yield ids
