"""Dividing the files of a preparation: into parts for machines, and those into chunks for processes."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from treadle.errors import SettingsError

CHUNK_BYTES = 2**24
"""Smaller files are taken together, up to this size."""
MOST_PARTS = 9999


class Part(NamedTuple):
    number: int = 1
    """From 1."""
    total: int = 1

    @staticmethod
    def parse(text: str) -> "Part":
        number, _, total = text.partition("/")
        if not (number.isdecimal() and total.isdecimal() and 1 <= float(number) <= float(total) <= MOST_PARTS):
            raise SettingsError(f"--part {text}: give I/N, such as 1/4, with I from 1 to N and N at most {MOST_PARTS}.")
        return Part(int(number), int(total))

    @property
    def folder_name(self) -> str:
        return f"part-{self.number:04}-of-{self.total:04}"


class Chunk(NamedTuple):
    files: range
    """Their numbers."""
    size: int
    start: Fraction = Fraction(0)
    stop: Fraction = Fraction(1)
    """Of a file that lies in several parts, the share of its documents and pieces that lies in this one."""

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == 1


def chunks_of(sizes: Sequence[int], part: Part) -> list[Chunk]:
    """Each part has the same share of the files' bytes, and the parts follow one another."""
    sizes = [max(size, 1) for size in sizes]  # an empty file is reported by one part
    first_byte = Fraction(sum(sizes) * (part.number - 1), part.total)
    last_byte = Fraction(sum(sizes) * part.number, part.total)
    chunks: list[Chunk] = []
    for number, (size, end) in enumerate(zip(sizes, itertools.accumulate(sizes), strict=True)):
        start = max(Fraction(0), 1 - (end - first_byte) / size)
        stop = min(Fraction(1), 1 - (end - last_byte) / size)
        if start >= stop:
            continue
        chunk = Chunk(range(number, number + 1), size, start, stop)
        if chunks and chunk.is_whole and chunks[-1].is_whole and chunks[-1].size + size <= CHUNK_BYTES:
            before = chunks.pop()
            chunk = Chunk(range(before.files.start, number + 1), before.size + size)
        chunks.append(chunk)
    return chunks
