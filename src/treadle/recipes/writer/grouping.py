"""Which of a writer's fields are kept, and the groups in which they run."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import InputError
from treadle.recipes.writer.contexts import Contexts
from treadle.recipes.writer.data import Passage
from treadle.storage.cache import cached
from treadle.storage.fingerprints import digest


def kept_fields(
    contexts: Contexts, records: np.ndarray, max_item_tokens: int, skip_bad: bool, tally: Counter[str]
) -> np.ndarray:
    """The numbers of those that are kept and fit. None is cut short."""
    fields = contexts.fields_of(records)
    context_lengths = contexts.columns["context_length"][contexts.field_records[fields]]
    prompt_lengths = contexts.prompt_lengths[fields]
    target_lengths = contexts.target_lengths[fields]
    wanted = contexts.keeps[fields] == 1
    empty = wanted & ((context_lengths == 0) | (prompt_lengths == 0))
    if empty.any() and not skip_bad:
        raise _empty_field(contexts, fields[empty][0])
    too_long = wanted & ~empty & (context_lengths + prompt_lengths + target_lengths > max_item_tokens)
    kept = wanted & ~empty & ~too_long
    counted = {"not_kept": ~wanted, "empty": empty, "too_long": too_long, "items": kept}
    tally.update({name: int(chosen.sum()) for name, chosen in counted.items()})
    tally["target_tokens"] += int(target_lengths[kept].sum())
    return fields[kept]


def _empty_field(contexts: Contexts, field: int) -> InputError:
    record = contexts.field_records[field]
    empty = "the context"
    if contexts.columns["context_length"][record]:
        empty = f"the prompt of field {field - contexts.first_fields[record] + 1}"
    return InputError(
        f"{contexts.place(record)}: {empty} is empty, and needs at least one token. "
        "Fill it in, or pass over such fields with --skip-bad-records."
    )


class Outline(NamedTuple):
    """What grouping needs to know of a passage."""

    context_length: int
    longest_field: int
    """In slots."""
    context_hash: int
    fields: list[int]
    """Their numbers."""

    @property
    def cost(self) -> int:
        return self.context_length + len(self.fields) * self.longest_field


def group(outlines: Iterable[Outline], budget: int) -> Iterator[list[Outline]]:
    """Whole records of like length, as many as the budget allows. One that is over it runs by itself.

    A group costs its slots, once contexts and rows are each padded to their longest.
    """
    members: list[Outline] = []
    rows = 0
    longest_row = 0
    for outline in sorted(_merged(outlines, budget), key=lambda each: (each.context_length, each.longest_field)):
        rows += len(outline.fields)
        longest_row = max(longest_row, outline.longest_field)
        if members and (len(members) + 1) * outline.context_length + rows * longest_row > budget:
            yield members
            members = []
            rows = len(outline.fields)
            longest_row = outline.longest_field
        members.append(outline)
    if members:
        yield members


def _merged(outlines: Iterable[Outline], budget: int) -> Iterator[Outline]:
    """A table with a line for each field repeats its contexts."""
    by_context: dict[int, list[Outline]] = {}
    for outline in outlines:
        same = by_context.setdefault(outline.context_hash, [])
        if same:
            longest = max(same[-1].longest_field, outline.longest_field)
            both = outline._replace(longest_field=longest, fields=same[-1].fields + outline.fields)
            if both.cost <= budget:
                same[-1] = both
                continue
        same.append(outline)
    return itertools.chain.from_iterable(by_context.values())


class StoredGroups(Sequence[list[Passage]]):
    """A group's ids are read when it is asked for."""

    def __init__(self, contexts: Contexts, fields: np.ndarray, budget: int) -> None:
        """`fields` are in the order of their records."""
        self.contexts = contexts
        groups = list(group(self._outlines(fields), budget))
        passages = list(itertools.chain.from_iterable(groups))
        self.fields = np.fromiter(itertools.chain.from_iterable(passage.fields for passage in passages), np.int64)
        self.passage_bounds = np.cumsum([0, *(len(passage.fields) for passage in passages)])
        self.group_bounds = np.cumsum([0, *map(len, groups)])
        self.context_slots = sum(passage.context_length for passage in passages)
        self.written_slots = int(self._slots(fields).sum())
        self.highest_cost = max(passage.cost for passage in passages)
        """Of a passage by itself."""

    def __len__(self) -> int:
        return len(self.group_bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        bounds = self.passage_bounds[self.group_bounds[index] : self.group_bounds[index + 1] + 1]
        return [self.contexts.passage(self.fields[start:stop].tolist()) for start, stop in itertools.pairwise(bounds)]

    @property
    def key(self) -> str:
        places = np.concatenate([[len(self), len(self.fields)], self.fields, self.passage_bounds, self.group_bounds])
        return digest(self.contexts.key, hashlib.sha256(places.tobytes()).hexdigest())

    def _slots(self, fields: np.ndarray) -> np.ndarray:
        return self.contexts.prompt_lengths[fields] + self.contexts.target_lengths[fields] - 1

    def _outlines(self, fields: np.ndarray) -> Iterator[Outline]:
        owners = self.contexts.field_records[fields]
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        records = owners[starts]
        lengths = self.contexts.columns["context_length"][records].tolist()
        hashes = self.contexts.columns["context_hash"][records].tolist()
        longest = np.maximum.reduceat(self._slots(fields), starts).tolist()
        own_fields = (fields[start:stop].tolist() for start, stop in itertools.pairwise([*starts, len(fields)]))
        return map(Outline, lengths, longest, hashes, own_fields)


class Survey(NamedTuple):
    fingerprint: str
    largest_id: int


def survey(parts: Sequence[StoredGroups]) -> Survey:
    """It takes a pass over all the ids, so it is cached."""

    def fill(folder: Path) -> None:
        # Stopped runs have stored `digest(parts)`, with the groups as lists. This is the same, a group at a time.
        fingerprint = hashlib.sha256(b"[[")
        largest_id = 0
        for part_number, part in enumerate(parts):
            fingerprint.update(b", [" if part_number else b"[")
            for number, passages in enumerate(part):
                separator = ", " if number else ""
                fingerprint.update((separator + json.dumps(passages)).encode())
                largest_id = max(largest_id, *map(_largest_id, passages))
            fingerprint.update(b"]")
        fingerprint.update(b"]]")
        (folder / "survey.json").write_text(json.dumps([fingerprint.hexdigest(), largest_id]))

    folder = cached("groups", digest([part.key for part in parts]), fill)
    return Survey(*json.loads((folder / "survey.json").read_text()))


def _largest_id(passage: Passage) -> int:
    return max(max(passage.context), *(max(field.prompt + field.target) for field in passage.fields))
