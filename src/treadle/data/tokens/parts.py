"""The folders of `treadle data prepare --part I/N`, which are read together as one store."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.tokens.chunks import MOST_PARTS, Part
from treadle.data.tokens.store_writer import DOCUMENT_DTYPE, MANIFEST, SCAN_TOKENS
from treadle.errors import InputError
from treadle.storage.files import read_json

PART_FORMAT_VERSION = 3
"""A reader of version 2 would take a part for the whole."""
_SHOWN_PARTS = 20


def group_parts(folders: Sequence[Path]) -> list[list[Path]]:
    """Each whole prepared folder alone, and the parts of one preparation together and in order."""
    sets: dict[object, dict[Part, Path]] = {}
    for folder in dict.fromkeys(folders):
        described = read_json(folder / MANIFEST).get("part")
        if described is None:
            sets[folder] = {Part(): folder}
            continue
        part, whole = _part_of(described, folder)
        first = sets.setdefault((whole, part.total), {}).setdefault(part, folder)
        if first != folder:
            raise InputError(f"{first} and {folder} are both part {part.number} of one preparation. Leave one out.")
    incomplete = [parts for parts in sets.values() if len(parts) < next(iter(parts)).total]
    if incomplete:
        raise _missing_parts_error(incomplete)
    return [[parts[part] for part in sorted(parts)] for parts in sets.values()]


def _part_of(described: Any, folder: Path) -> tuple[Part, str]:
    match described:
        case {"number": int(number), "of": int(total), "whole": str(whole)} if 1 <= number <= total <= MOST_PARTS:
            return Part(number, total), whole
    raise InputError(f"{folder / MANIFEST} does not say which part it is. Delete {folder} and prepare it again.")


def _missing_parts_error(incomplete: list[dict[Part, Path]]) -> InputError:
    parts = incomplete[0]
    first, folder = next(iter(parts.items()))
    missing = [f"{number}/{first.total}" for number in range(1, first.total + 1) if (number, first.total) not in parts]
    named = ", ".join(missing[:_SHOWN_PARTS])
    if len(missing) > _SHOWN_PARTS:
        named += f" and {len(missing) - _SHOWN_PARTS:,} more"
    lack = f"{folder} is one of {first.total} parts, and the set lacks {named}."
    if len(incomplete) > 1:
        other = next(iter(incomplete[1].values()))
        return InputError(
            f"{lack} {other} was prepared from other files, or with another tokenizer or other flags. "
            "Prepare all the parts with one command, changing only I in --part I/N."
        )
    return InputError(
        f"{lack} Prepare what is missing with --part {missing[0]}, and give the one folder that holds all the parts."
    )


def write_joined_ends(file: Path, ends: Sequence[Any], lengths: Sequence[int]) -> None:
    """`ends` and `lengths` are each part's own. A document may go on from one part into the next."""
    offset = 0
    with file.open("wb") as output:
        for own, length in zip(ends, lengths, strict=True):
            for start in range(0, len(own), SCAN_TOKENS):
                output.write((own[start : start + SCAN_TOKENS] + offset).astype(DOCUMENT_DTYPE).tobytes())
            offset += length


class Concatenated:
    """Arrays that follow one another, without a copy. Has a length, and slices to numpy arrays."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = arrays
        self.bounds = np.cumsum([0, *map(len, arrays)])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        first, last = np.searchsorted(self.bounds[1:-1], [start, max(start, stop - 1)], side="right")
        slices = []
        for number in range(first, last + 1):
            offset = int(self.bounds[number])
            slices.append(self.arrays[number][max(start - offset, 0) : max(stop - offset, 0)])
        return np.concatenate(slices)
