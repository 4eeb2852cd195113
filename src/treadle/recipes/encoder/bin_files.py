"""An encoder's .bin files: whole documents, each `CLS text SEP`, or with a label `CLS label 65535 text SEP`."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.documents import NO_LABEL, Extents
from treadle.data.read.sources import Source
from treadle.data.read.split_files import COMPANIONS
from treadle.data.tokens.file_array import FileArray
from treadle.data.tokens.store import prepared_folders
from treadle.data.tokens.token_files import BIN_MAGIC, HEADER_BYTES, open_token_file, vocabulary_digest, write_bin
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.storage.files import check_format, read_json
from treadle.storage.remote import is_remote

FORMAT_VERSION = 1
MARK = 65535
"""Follows a label. In the label's own place it means that there is none."""
FILE_TOKENS = 10**8
DOCUMENT_TOKENS = 2**16
LABELS_FILE = "labels.json"
_NAME = re.compile(r".+_(?P<split>[a-z]+)_\d{6}\.bin")
_EVALUATION_SPLITS = {"val", "valid", "validation", "dev", "test"}


def bin_files_of(source: Source) -> list[str]:
    """Empty if the source is of another kind."""
    folders = prepared_folders(source)
    if folders:
        raise InputError(f"{folders[0]} was prepared for a decoder. Give the text itself, or add --format bin.")
    bin_files = [file for file in source.files if file.lower().endswith(".bin")]
    if not bin_files:
        return []
    splits = set()
    for file in source.files:
        name = Path(file).name
        if not name.lower().endswith(".bin") and name not in COMPANIONS:
            raise InputError(
                f"{file} is not a shard, and {bin_files[0]} is. Give them as two patterns, such as '*.bin'."
            )
        match = _NAME.fullmatch(name)
        if match:
            splits.add(match["split"])
    if "train" in splits and splits & _EVALUATION_SPLITS:
        raise InputError(
            f"{Path(bin_files[0]).parent} holds shards of the splits {' and '.join(sorted(splits))}. "
            "Name one with a pattern: --data 'FOLDER/*_train_*.bin', and another with --eval-data."
        )
    return bin_files


def beside(bin_file: str, name: str) -> Path | None:
    """The file of this name in the same local folder, if there is one."""
    file = Path(bin_file).with_name(name)
    if is_remote(bin_file) or not file.exists():
        return None
    return file


def check_tokenizer(bin_files: Sequence[str], tokenizer: Tokenizer | None) -> None:
    """Refuse shards whose ids mean something else to this tokenizer than to the one beside them."""
    if tokenizer is None:
        return
    for file in dict.fromkeys(beside(path, "tokenizer.json") for path in bin_files):
        if file is not None and vocabulary_digest(Tokenizer.load(file)) != vocabulary_digest(tokenizer):
            raise InputError(
                f"The shards in {file.parent} were prepared with another tokenizer than {tokenizer.name}. "
                "Give the text itself, or prepare it again with --tokenizer MODEL."
            )


def label_names(bin_file: str) -> list[str] | None:
    """Those that the file's numbers stand for, if its writer left them."""
    file = beside(bin_file, LABELS_FILE)
    if file is None:
        return None
    content = read_json(file)
    check_format(content, FORMAT_VERSION, file)
    if not isinstance(content.get("labels"), list):
        raise InputError(f'{file} has no list of "labels". Prepare the shards again.')
    return [str(name) for name in content["labels"]]


def open_bin(path: str) -> FileArray:
    ids = open_token_file(path).tokens
    if getattr(ids, "offset", 0) != HEADER_BYTES:
        raise InputError(
            f"{path}: the file does not begin with the magic number {BIN_MAGIC}, so it is not a shard. "
            "Write one with: treadle data prepare --format bin"
        )
    return ids


def read_bin(path: str, cls_id: int | None, vocab_size: int, labelled: bool | None = None) -> Extents:
    """Unless told, its first token says what CLS is, and its first document whether there are labels."""
    stored = open_bin(path)
    ids = stored[:]
    if cls_id is None:
        cls_id = int(ids[0])
    if ids[0] != cls_id:
        raise InputError(
            f"{path}: the first token is {ids[0]}, and a shard begins with CLS, which is {cls_id}. "
            "Name the tokenizer that it was written with: --tokenizer NAME."
        )
    if labelled is None:
        labelled = len(ids) > 2 and ids[2] == MARK
    starts = np.flatnonzero(ids == cls_id)
    if labelled:
        starts = starts[np.diff(starts, prepend=-2) > 1]  # a label may equal CLS
    lengths = np.diff(starts, append=len(ids))

    outside_vocabulary = ids >= vocab_size
    if labelled:
        third_ids = ids[np.minimum(starts + 2, len(ids) - 1)]
        unmarked = starts[(lengths < 3) | (third_ids != MARK)]
        if len(unmarked):
            raise InputError(
                f"{path}, token {unmarked[0]}: the document has no label, as {MARK} does not follow CLS and one more "
                "id. Prepare the shard from records that have a text and a label."
            )
        outside_vocabulary[starts + 1] = False  # the label
        outside_vocabulary[starts + 2] = False  # the mark
    if outside_vocabulary.any():
        first = outside_vocabulary.argmax()
        raise InputError(
            f"{path}, token {first}: the id {ids[first]} is outside the vocabulary of "
            f"{vocab_size}. Use the model or tokenizer that the shard was written for."
        )

    if not labelled:
        return Extents(stored, starts, lengths)
    labels = ids[starts + 1].astype(np.int64)
    labels[labels == MARK] = NO_LABEL
    return Extents(_MarkAsCls(stored, cls_id), starts + 2, lengths - 2, labels=labels)


class _MarkAsCls:
    """Shows the mark as CLS. A document can then begin at its mark, past its label, and the ids stay on disk."""

    def __init__(self, ids: FileArray, cls_id: int) -> None:
        self.ids = ids
        self.cls_id = cls_id

    def __getitem__(self, span: Any) -> np.ndarray:
        ids = self.ids[span]
        return np.where(ids == MARK, self.cls_id, ids)


def write_bin_files(documents: Iterable[Sequence[int] | np.ndarray], folder: Path, stem: str) -> int:
    """Returns the number of tokens. No document is split between two files."""
    paths = (folder / f"{stem}_{number:06d}.bin" for number in itertools.count())
    buffer = np.empty(FILE_TOKENS, np.uint16)  # memory is taken only as it fills
    filled = 0
    total = 0
    for ids in documents:
        if filled + len(ids) > FILE_TOKENS:
            write_bin(next(paths), buffer[:filled])
            filled = 0
        buffer[filled : filled + len(ids)] = ids
        filled += len(ids)
        total += len(ids)
    write_bin(next(paths), buffer[:filled])
    return total
