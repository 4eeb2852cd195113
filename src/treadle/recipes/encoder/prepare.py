"""`treadle data prepare --format bin`: an encoder's shards, with their tokenizer and label names beside them."""

import glob
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from treadle.data.read.records import ReadOptions, Record, read_records
from treadle.data.read.sources import Source, is_remote
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError
from treadle.recipes.encoder import bin_files as shards
from treadle.recipes.encoder.common import own_tokenizer
from treadle.recipes.encoder.labelled import encode, in_order
from treadle.recipes.encoder.special_tokens import choose_framed
from treadle.storage.files import remove, write_json

_PASSAGE = re.compile(r"(?s).{1,16000}\Z|.{1,15999}\n|.{1,16000}(?= )|.{1,16000}")
"""Even at four tokens a character, it fits in a document."""


def prepare_shards(
    files: Sequence[str],
    out: Path,
    tokenizer: str | None,
    options: ReadOptions,
    max_tokens: int | None = None,
    name: str = "data",
    split: str = "train",
) -> tuple[int, str]:
    """Returns the number of tokens, and the pattern that finds them.

    Several splits may share a folder. The later ones then take the tokenizer and the labels of the first.
    """
    stem = f"{name}_{split}"
    if not re.fullmatch(r"\w[\w.-]*", stem):
        raise SettingsError(f"--name and --split make the file name {stem!r}. Use only letters, digits and dashes.")
    held = sorted(out.iterdir()) if out.is_dir() else []
    if out.is_file() or any(p.name not in shards.BESIDE and p.suffix != ".bin" and p.name[0] != "." for p in held):
        raise InputError(f"{out} exists and holds more than shards. Give another --out.")
    replaced = [path for path in held if re.fullmatch(rf"{re.escape(stem)}_\d{{6}}\.bin", path.name)]
    kept = [str(path) for path in held if path.suffix == ".bin" and path not in replaced]
    files = [file for file in files if is_remote(file) or Path(file).resolve().parent != out.resolve()] or files
    options = replace(options, kinds=("labelled", "text"), labels_optional=True)
    chosen = _tokenizer(tokenizer, files, options, out if kept else None)
    labels = _labels(files, options, shards.label_names(kept[0]) if kept else None)

    scratch = out / f".{stem}.partial"
    try:
        remove(scratch)
        documents = _documents(_in_passages(read_records(files, options)), chosen, labels)
        count = shards.write_shards(_until(documents, max_tokens), scratch, stem)
        chosen.save(scratch)
        if labels:
            write_json(scratch / shards.LABELS_FILE, {"format_version": shards.FORMAT_VERSION, "labels": labels})
        for path in replaced if kept else held:
            if path.name[0] != ".":
                path.unlink()
        for path in scratch.iterdir():
            if path.suffix == ".bin" or path.name in shards.BESIDE:
                shutil.move(path, out / path.name)
    finally:
        remove(scratch)
    return count, f"{glob.escape(str(out))}/{stem}_*.bin"


def _tokenizer(name: str | None, files: Sequence[str], options: ReadOptions, shared: Path | None) -> Tokenizer:
    before = shared and (shared / "tokenizer.json").exists() and choose_framed(str(shared), (), options, True)
    if before and name is None:
        return before
    found = choose_framed(name or own_tokenizer(files, learned=True), [Source("data", tuple(files))], options, True)
    if before and before.fingerprint != found.fingerprint:
        raise InputError(f"The other shards in {shared} have another tokenizer. Leave out --tokenizer to use theirs.")
    if found.size > shards.MARK:
        raise SettingsError(
            f"The tokenizer {found.name} has {found.size:,} ids, and a shard holds none above {shards.MARK - 1:,}. "
            "Choose a smaller one, or train on the text itself."
        )
    return found


def _labels(files: Sequence[str], options: ReadOptions, before: list[str] | None) -> list[str] | None:
    """The names that the shards' numbers will stand for. Labels that are small numbers stand for themselves."""
    records = read_records(files, options)
    first = next(records)
    if not first.fields.keys() & {"label", "text_pair"} and before is None:
        return None
    names = in_order({record.fields.get("label", "-1") for record in itertools.chain([first], records)} - {"-1"})
    if before is None and all(re.fullmatch("0|[1-9][0-9]{0,3}", name) for name in names):
        names = [str(number) for number in range(max(map(int, names), default=-1) + 1)]
    labels = list(dict.fromkeys([*(before or ()), *names]))
    if before and labels != before:
        raise InputError(
            f"{files[0]} has the label {labels[len(before)]!r}, which the other shards in the folder lack. "
            "Correct it, or prepare the training split first."
        )
    if len(labels) > shards.MARK:
        raise InputError(f"{files[0]} has {len(labels):,} labels. Name the right column with --columns label=NAME.")
    return labels


def _in_passages(records: Iterable[Record]) -> Iterator[Record]:
    """A plain text file is one record, however long. As several documents, none of it is cut off."""
    for record in records:
        passages = _PASSAGE.findall(record.fields["text"]) if record.raw is None else ()
        yield from [replace(record, fields={"text": passage}) for passage in passages] or [record]


def _documents(records: Iterable[Record], tokenizer: Tokenizer, labels: list[str] | None) -> Iterator[list[int]]:
    numbers = {name: number for number, name in enumerate(labels or ())}
    for record, ids in encode(records, tokenizer, shards.DOCUMENT_TOKENS - 2 * (labels is not None)):
        if labels is not None:
            ids[1:1] = numbers.get(record.fields.get("label", ""), shards.MARK), shards.MARK
        elif "label" in record.fields:
            raise InputError(f"{record.place} has a label, and the first record has none. Label all or none.")
        yield ids


def _until(documents: Iterable[list[int]], limit: int | None) -> Iterator[list[int]]:
    count = 0
    for ids in documents:
        yield ids
        count += len(ids)
        if limit is not None and count >= limit:
            return
