"""Checking the ids of a flat token file: on a disk all at once, and in a bucket as they are read."""

import json
from typing import Any

import numpy as np

from treadle.data.tokens.file_array import FileArray
from treadle.errors import InputError
from treadle.storage.fingerprints import digest, remembered_under

SCAN_TOKENS = 2**20


def outside_vocabulary(token_id: int, place: str, vocab_size: int) -> InputError:
    return InputError(
        f"{place}: the id {token_id} is outside the model's vocabulary of {vocab_size}. "
        "Use the model or tokenizer that the ids were made for, or raise --model.vocab-size."
    )


def largest_in(ids: Any, path: str, key: str) -> tuple[int, str]:
    """The largest id, and where it is. It is remembered under `key`."""

    def scan() -> str:
        largest = (-1, 0)
        for start in range(0, len(ids), SCAN_TOKENS):
            some = ids[start : start + SCAN_TOKENS]
            _refuse_negative(some, start, path)
            if some.max() > largest[0]:
                largest = (int(some.max()), start + int(some.argmax()))
        return json.dumps(largest)

    largest_id, index = json.loads(remembered_under(digest("largest id", key), scan))
    return largest_id, f"{path}, token {index}"


def _refuse_negative(ids: np.ndarray, first: int, path: str) -> None:
    if ids.dtype.kind == "i" and ids.min(initial=0) < 0:
        raise InputError(f"{path}, token {first + ids.argmin()}: the id {ids.min()} is negative. Write it anew.")


class UnscannedIds(FileArray):
    """Those of a file in a bucket. Checking them ahead would mean downloading them all."""

    vocab_size: int | None = None
    """Once the model is known."""

    def largest_in_head(self) -> tuple[int, str]:
        """A file for another vocabulary usually shows it in its first ids, and is then refused before training."""
        head = self.file.head()[self.offset :]
        ids = np.frombuffer(head, self.dtype, min(len(self), len(head) // self.dtype.itemsize))
        if not len(ids):
            return -1, self.file.name
        _refuse_negative(ids, 0, self.file.name)
        return int(ids.max()), f"{self.file.name}, token {ids.argmax()}"

    def _read(self, first: int, count: int) -> np.ndarray:
        ids = super()._read(first, count)
        _refuse_negative(ids, first, self.file.name)
        if self.vocab_size is not None and ids.max(initial=0) >= self.vocab_size:
            place = f"{self.file.name}, token {first + ids.argmax()}"
            raise outside_vocabulary(int(ids.max()), place, self.vocab_size)
        return ids
