"""An encoder's .bin shards: whole documents, each `CLS text SEP`, or with a label `CLS label 65535 text SEP`."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.documents import NO_LABEL, Documents
from treadle.data.read.sources import Source, is_remote
from treadle.data.tokens.store import prepared_folders
from treadle.data.tokens.token_files import BIN_MAGIC, HEADER_BYTES, open_token_file, write_bin
from treadle.errors import InputError
from treadle.storage.files import check_format, read_json

FORMAT_VERSION = 1
MARK = 65535
"""Follows a label. In the label's own place it means that there is none."""
SHARD_TOKENS = 10**8
DOCUMENT_TOKENS = 2**16
LABELS_FILE = "labels.json"
BESIDE = {"tokenizer.json", "tokenizer_config.json", LABELS_FILE}
"""What a folder of shards may also hold."""
_NAME = re.compile(r".+_([a-z]+)_\d{6}\.bin")


def shard_files(source: Source) -> list[str]:
    """Empty if the source is of another kind."""
    shards = [file for file in source.files if file.lower().endswith(".bin")]
    if folders := prepared_folders(source):
        raise InputError(f"{folders[0]} was prepared for a decoder. Give the text itself, or add --format bin.")
    if others := [file for file in source.files if shards and Path(file).name not in BESIDE and file not in shards]:
        raise InputError(f"{others[0]} is not a shard, and {shards[0]} is. Give them as two patterns, such as '*.bin'.")
    splits = {found[1] for file in shards if (found := _NAME.fullmatch(Path(file).name))}
    if "train" in splits and splits & {"val", "valid", "validation", "dev", "test"}:
        raise InputError(
            f"{Path(shards[0]).parent} holds shards of the splits {' and '.join(sorted(splits))}. "
            "Name one with a pattern: --data 'FOLDER/*_train_*.bin', and another with --eval-data."
        )
    return shards


def beside(shard: str, name: str) -> Path | None:
    file = Path(shard).with_name(name)
    return file if not is_remote(shard) and file.exists() else None


def label_names(shard: str) -> list[str] | None:
    """Those that the shard's numbers stand for, if its writer left them."""
    if (file := beside(shard, LABELS_FILE)) is None:
        return None
    stored = read_json(file)
    check_format(stored, FORMAT_VERSION, file)
    if not isinstance(stored.get("labels"), list):
        raise InputError(f'{file} has no list of "labels". Prepare the shards again.')
    return [str(name) for name in stored["labels"]]


def map_shard(path: str) -> np.ndarray:
    ids = open_token_file(path).tokens
    if getattr(ids, "offset", 0) != HEADER_BYTES:
        raise InputError(
            f"{path}: the file does not begin with the magic number {BIN_MAGIC}, so it is not a shard. "
            "Write one with: treadle data prepare --format bin"
        )
    return np.asarray(ids)


def read_shard(path: str, cls_id: int | None, vocab_size: int, labelled: bool | None = None) -> Documents:
    """Unless told, its first token says what CLS is, and its first document whether there are labels."""
    ids = map_shard(path)
    cls_id = int(ids[0]) if cls_id is None else cls_id
    if ids[0] != cls_id:
        raise InputError(
            f"{path}: the first token is {ids[0]}, and a shard begins with CLS, which is {cls_id}. "
            "Name the tokenizer that it was written with: --tokenizer NAME."
        )
    labelled = ids[2:3].tolist() == [MARK] if labelled is None else labelled
    starts = np.flatnonzero(ids == cls_id)
    if labelled:
        starts = starts[np.diff(starts, prepend=-2) > 1]  # a label may equal CLS
    stops, outside = np.append(starts[1:], len(ids)), ids >= vocab_size
    if labelled:
        if len(unmarked := starts[(stops - starts < 3) | (ids[np.minimum(starts + 2, len(ids) - 1)] != MARK)]):
            raise InputError(
                f"{path}, token {unmarked[0]}: the document has no label, as {MARK} does not follow CLS and one more "
                "id. Prepare the shard from records that have a text and a label."
            )
        outside[starts + 1] = outside[starts + 2] = False
    if outside.any():
        raise InputError(
            f"{path}, token {outside.argmax()}: the id {ids[outside.argmax()]} is outside the vocabulary of "
            f"{vocab_size}. Use the model or tokenizer that the shard was written for."
        )
    if not labelled:
        return Documents.within(ids, starts, stops)
    labels = ids[starts + 1].astype(np.int64)
    return Documents.within(_MarkAsCls(ids, cls_id), starts + 2, stops, np.where(labels == MARK, NO_LABEL, labels))


class _MarkAsCls:
    """A document that is read from its mark on then has no label in it, and the file stays mapped."""

    def __init__(self, ids: np.ndarray, cls_id: int) -> None:
        self.ids, self.cls_id = ids, cls_id

    def __getitem__(self, span: Any) -> np.ndarray:
        return np.where(self.ids[span] == MARK, self.cls_id, self.ids[span])


def write_shards(documents: Iterable[Sequence[int]], folder: Path, stem: str) -> int:
    """Returns the number of tokens. No document is split between two shards."""
    held, total = np.empty(SHARD_TOKENS, np.uint16), 0  # memory is taken only as it fills
    size, paths = 0, (folder / f"{stem}_{number:06d}.bin" for number in itertools.count())
    for ids in documents:
        if size + len(ids) > SHARD_TOKENS:
            write_bin(next(paths), held[:size])
            size = 0
        held[size : size + len(ids)] = ids
        size, total = size + len(ids), total + len(ids)
    write_bin(next(paths), held[:size])
    return total
