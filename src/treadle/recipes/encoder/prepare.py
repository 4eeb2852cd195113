"""`treadle data prepare --format bin`: an encoder's .bin files, with their tokenizer and label names beside them."""

import functools
import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from treadle.data.read.records import ReadOptions, Record, read_records
from treadle.data.read.sources import Source
from treadle.data.read.split_files import COMPANIONS
from treadle.data.read.tally import Tally
from treadle.data.tokens.choose import resolve_tokenizer
from treadle.data.tokens.preparation import Encoding, Preparation
from treadle.data.tokens.prepare import without_outputs
from treadle.data.tokens.store_writer import DOCUMENT_DTYPE, StoreWriter
from treadle.data.tokens.tokenizer import TEMPLATE_FILE, Tokenizer
from treadle.errors import InputError, SettingsError
from treadle.recipes.encoder import bin_files
from treadle.recipes.encoder.bin_files import DOCUMENT_TOKENS, LABELS_FILE, MARK
from treadle.recipes.encoder.labelled import encode_records, in_order, report_cut
from treadle.recipes.encoder.special_tokens import TruncatingTokenizer, add_cls_sep
from treadle.recipes.encoder.vocabulary import TOKENIZER_RULES, tokenizer_for_text
from treadle.storage.files import remove, write_json
from treadle.storage.outputs import check_folder, writing_folder, written_files

_PASSAGE = re.compile(r"(?s).{1,16000}\Z|.{1,15999}\n|.{1,16000}(?= )|.{1,16000}")
"""The rest of a text, or else up to a line's end, or a word's. It fits a document at four tokens a character."""
_SMALL_NUMBER = re.compile("0|[1-9][0-9]{0,3}")
_UNLABELLED = "-1"


def prepare_shards(
    files: Sequence[str],
    out: Path,
    tokenizer_name: str | None,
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
    if options.special_ids:
        raise SettingsError("--special-tokens ids does not go with --format bin, where CLS begins each document.")
    check_folder(out, "a folder of shards", lambda folder: any(folder.glob("*.bin")))
    same_split = re.compile(rf"{re.escape(stem)}_\d{{6}}\.bin")
    options = replace(options, kinds=("labelled", "text"), labels_optional=True)
    files = without_outputs(files, [out / file for file in written_files(out, _shards_of_release)])
    other_splits: list[Path] = []

    def stays(file: str) -> bool:
        return bool(other_splits) and not same_split.fullmatch(file)

    with writing_folder(out, _shards_of_release, inputs=files, stays=stays) as scratch:
        other_splits += sorted(path for path in out.glob("*.bin") if not same_split.fullmatch(path.name))
        tokenizer = _tokenizer(tokenizer_name, files, options, out if other_splits else None)
        earlier_labels = bin_files.label_names(str(other_splits[0])) if other_splits else None
        labels = _labels(files, options, earlier_labels)
        preparation = Preparation(_ShardEncoding(tokenizer, options, max_tokens, labels=labels), files, out)
        store, manifest = preparation.run()
        count = bin_files.write_bin_files(_documents_in(store, manifest["dtype"]), scratch, stem)
        _report_cuts(store, files, _document_limit(labels))
        if not other_splits or not (out / "tokenizer.json").exists():
            tokenizer.save(scratch)
            (scratch / TEMPLATE_FILE).unlink(missing_ok=True)
        if labels:
            write_json(scratch / LABELS_FILE, {"format_version": bin_files.FORMAT_VERSION, "labels": labels})
    remove(preparation.work)
    return count, f"{glob.escape(str(out))}/{stem}_*.bin"


def _shards_of_release(folder: Path) -> list[Path]:
    """The files that treadle 0.1 wrote there. It left no list of them."""
    shards = list(folder.glob("*_" + "[0-9]" * 6 + ".bin"))
    if not shards or not (folder / "tokenizer.json").exists():
        return []
    return shards + [folder / name for name in COMPANIONS]


def _tokenizer(name: str | None, files: Sequence[str], options: ReadOptions, shared: Path | None) -> Tokenizer:
    """`shared` is the output folder, if other splits are in it."""
    earlier = None
    if shared is not None and (shared / "tokenizer.json").exists():
        earlier = add_cls_sep(Tokenizer.load(shared))
    rules = replace(TOKENIZER_RULES, default=functools.partial(tokenizer_for_text, learned=True))
    source = Source("data", tuple(files), options.split)
    tokenizer = resolve_tokenizer(name, earlier, [source], options, rules).tokenizer
    if tokenizer is None:
        raise InputError(f"{files[0]} holds ids, and --format bin needs text. Give the text itself.")
    tokenizer = add_cls_sep(tokenizer)
    if earlier is not None and earlier.fingerprint != tokenizer.fingerprint:
        raise InputError(f"The other shards in {shared} have another tokenizer. Leave out --tokenizer to use theirs.")
    if tokenizer.size > MARK:
        raise SettingsError(
            f"The tokenizer {tokenizer.name} has {tokenizer.size:,} ids, and a shard holds none above {MARK - 1:,}. "
            "Choose a smaller one, or train on the text itself."
        )
    return tokenizer


def _labels(files: Sequence[str], options: ReadOptions, earlier: list[str] | None) -> list[str] | None:
    """The names that the files' numbers will stand for. Labels that are small numbers stand for themselves."""
    records = read_records(files, options, Tally())  # the second reading gives the notices
    first = next(records).fields
    if "label" not in first and "text_pair" not in first and earlier is None:
        return None
    seen = {first.get("label", _UNLABELLED)}
    seen.update(record.fields.get("label", _UNLABELLED) for record in records)
    labels = in_order(seen - {_UNLABELLED})

    if earlier:
        for name in labels:
            if name not in earlier:
                raise InputError(
                    f"{files[0]} has the label {name!r}, which the other shards in the folder lack. "
                    "Correct it, or prepare the training split first."
                )
        labels = earlier
    elif earlier is None and all(map(_SMALL_NUMBER.fullmatch, labels)):
        largest = max(map(int, labels), default=-1)
        labels = [str(number) for number in range(largest + 1)]
    if len(labels) > MARK:
        raise InputError(f"{files[0]} has {len(labels):,} labels. Name the right column with --columns label=NAME.")
    return labels


@dataclass(frozen=True)
class _ShardEncoding(Encoding):
    labels: list[str] | None = None

    def pieces(self, records: Iterable[Record]) -> Iterator[Record]:
        """A plain text file is one record, however long. As several documents, none of it is cut off."""
        for record in records:
            is_plain_text = record.raw is None
            if is_plain_text and record.fields["text"]:
                for passage in _PASSAGE.findall(record.fields["text"]):
                    yield replace(record, fields={"text": passage})
            else:
                yield record

    def write(self, pieces: Iterable[Record], writer: StoreWriter) -> Iterator[int]:
        assert self.tokenizer is not None
        numbers = {name: number for number, name in enumerate(self.labels or ())}
        truncating = TruncatingTokenizer(self.tokenizer, _document_limit(self.labels))
        for record, ids, was_cut in encode_records(pieces, truncating):
            if self.labels is not None:
                label = numbers.get(record.fields.get("label", ""), MARK)
                ids = [ids[0], label, MARK, *ids[1:]]
            elif "label" in record.fields:
                raise InputError(f"{record.place} has a label, and the first record has none. Label all or none.")
            writer.add(ids, record)
            writer.end_document(file=writer.file_numbers[record.path], cut_line=record.line if was_cut else 0)
            if self.is_enough(writer):
                return
            yield 1


def _document_limit(labels: list[str] | None) -> int:
    return DOCUMENT_TOKENS if labels is None else DOCUMENT_TOKENS - 2  # room for the label and its mark


def _documents_in(store: Path, dtype: str) -> Iterator[np.ndarray]:
    ids = np.asarray(np.memmap(store / "tokens.bin", dtype, "r"))
    start = 0
    for end in np.asarray(np.memmap(store / "ends.bin", DOCUMENT_DTYPE, "r")):
        yield ids[start:end]
        start = end


def _report_cuts(store: Path, files: Sequence[str], limit: int) -> None:
    lines = np.memmap(store / "cut_line.bin", DOCUMENT_DTYPE, "r")
    cut = np.flatnonzero(lines)
    if len(cut):
        file = np.memmap(store / "file.bin", DOCUMENT_DTYPE, "r")[cut[0]]
        report_cut(len(cut), limit, f"{files[file]}, line {lines[cut[0]]}")
