"""A writer's records in the token store, and which of them are held out. Their ids stay on the disk."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

import numpy as np

from treadle.data.documents import Extents
from treadle.data.read.records import ReadOptions, Record, read_records, with_distinct_ids
from treadle.data.read.sources import Source
from treadle.data.tokens.store import Tokens, cached_store
from treadle.data.tokens.store_writer import StoreWriter, writing_store
from treadle.errors import InputError
from treadle.recipes.writer.data import Field, Passage, PlainFormat
from treadle.storage.fingerprints import as_number, digest

BATCH_RECORDS = 512
RecordSets = dict[str, np.ndarray]
"""By source, the numbers of records."""
_COLUMNS = (
    "context_length",
    "context_hash",  # of its ids
    "context_text",  # a hash of its text
    "unit",  # a hash of the record's group, else of the context's text
    "field_count",
    "split",
    "file",
    "line",
)


class Mark(IntEnum):
    """The split that a record names."""

    NONE = 0
    TRAIN = 1
    VAL = 2
    OTHER = 3


def open_contexts(source: Source, prompt_format: PlainFormat, options: ReadOptions, distinct_ids: bool) -> Tokens:
    """A document for each record: its context, then the prompt and the target of each field."""

    def write(folder: Path) -> None:
        with writing_store(folder, source.files, prompt_format.tokenizer) as writer:
            records = read_records(source.files, options, writer.tally)
            if distinct_ids:
                records = with_distinct_ids(records, options, writer.tally)
            while batch := list(itertools.islice(records, BATCH_RECORDS)):
                for record, passage in zip(batch, prompt_format.passages(batch), strict=True):
                    _add(writer, record, passage)

    depends_on = (prompt_format.key, distinct_ids, _COLUMNS)
    return cached_store(source.files, prompt_format.tokenizer, options, write, depends_on)


def _add(writer: StoreWriter, record: Record, passage: Passage) -> None:
    ids = list(passage.context)
    for field, texts in zip(passage.fields, record.fields["fields"], strict=True):
        writer.extend_list("fields", [len(ids), len(field.prompt), len(field.target), texts["keep"]])
        ids += field.prompt + field.target
    writer.add(ids, record)
    split = record.split.lower() if record.split else None
    writer.end_document(
        context_length=len(passage.context),
        context_hash=as_number(np.array(passage.context, "<u4").tobytes()),
        context_text=_rank(record.fields["context"]),
        unit=_rank(record.group or record.fields["context"]),
        field_count=len(passage.fields),
        split={None: Mark.NONE, "train": Mark.TRAIN, "val": Mark.VAL}.get(split, Mark.OTHER),
        file=writer.file_numbers[record.path],
        line=record.line,
    )


def _rank(text: str) -> int:
    """Sorts as the text's digest does."""
    return int(digest(text)[:15], 16)


class Contexts:
    """The records of several stores, numbered through. So are their fields."""

    def __init__(self, stores: Sequence[Tokens]) -> None:
        self.key = digest([store.key for store in stores])
        self._documents = Extents.join([store.documents() for store in stores])
        self._files = [store.tally.files for store in stores]
        self._bounds = np.cumsum([0, *(len(store.ends) for store in stores)])
        self.columns = {name: np.concatenate([store.columns[name] for store in stores]) for name in _COLUMNS}
        fields = np.concatenate([store.columns["fields"] for store in stores]).reshape(-1, 4)
        self.field_offsets, self.prompt_lengths, self.target_lengths, self.keeps = fields.T
        self.first_fields = self.columns["field_count"].cumsum() - self.columns["field_count"]

    @functools.cached_property
    def field_records(self) -> np.ndarray:
        return np.arange(len(self._documents)).repeat(self.columns["field_count"])

    def by_store(self) -> list[np.ndarray]:
        """The numbers of each store's records."""
        return [np.arange(start, stop) for start, stop in itertools.pairwise(self._bounds)]

    def fields_of(self, records: np.ndarray) -> np.ndarray:
        counts = self.columns["field_count"][records]
        earlier = counts.cumsum() - counts
        return (self.first_fields[records] - earlier).repeat(counts) + np.arange(counts.sum())

    def place(self, record: int) -> str:
        files = self._files[np.searchsorted(self._bounds, record, side="right") - 1]
        return f"{files[self.columns['file'][record]]}, line {self.columns['line'][record]}"

    def passage(self, fields: Sequence[int]) -> Passage:
        """Of fields that have the same context."""
        record = self.field_records[fields[0]]
        context = self._ids(record, 0, self.columns["context_length"][record])
        return Passage(context, tuple(map(self._field, fields)))

    def _field(self, number: int) -> Field:
        prompt_length = self.prompt_lengths[number]
        length = prompt_length + self.target_lengths[number]
        ids = self._ids(self.field_records[number], self.field_offsets[number], length)
        return Field(ids[:prompt_length], ids[prompt_length:])

    def _ids(self, record: int, offset: int, length: int) -> tuple[int, ...]:
        start = int(self._documents.starts[record] + offset)
        return tuple(self._documents.ids[start : start + int(length)].tolist())


def split_records(
    contexts: Contexts, marks: np.ndarray, sources: RecordSets, given: RecordSets, share: float, tally: Counter[str]
) -> tuple[RecordSets, RecordSets]:
    """Those to train on and those to evaluate on: the `given` ones, those marked val, or else a `share` of the rest."""
    everything = _joined(sources)
    is_held_out = np.zeros(len(marks), bool)
    if share and not (marks[everything] == Mark.VAL).any():
        held_out = _held_out(contexts, everything[marks[everything] == Mark.NONE], share)
        is_held_out = (marks == Mark.NONE) & np.isin(contexts.columns["context_text"], held_out)
    is_val = is_held_out | (marks == Mark.VAL)
    is_train = ~is_val & (marks != Mark.OTHER)
    tally["ignored_records"] = int((marks[everything] == Mark.OTHER).sum())

    train = {name: records[is_train[records]] for name, records in sources.items()}
    val = {name: records[is_val[records]] for name, records in sources.items()}
    for name, records in given.items():
        val[name] = np.append(val.get(name, records[:0]), records[marks[records] != Mark.TRAIN])
    _check_disjoint(contexts, _joined(train), _joined(val))
    return train, val


def _joined(sets: RecordSets) -> np.ndarray:
    return np.concatenate(list(sets.values()))


def _check_disjoint(contexts: Contexts, train: np.ndarray, val: np.ndarray) -> None:
    texts = contexts.columns["context_text"]
    in_both = val[np.isin(texts[val], texts[train])]
    if len(in_both):
        twin = train[texts[train] == texts[in_both[0]]][-1]
        raise InputError(
            f"{contexts.place(in_both[0])}: this context is held out, and also trained on ({contexts.place(twin)}). "
            "Put both in one split."
        )


def _held_out(contexts: Contexts, records: np.ndarray, share: float) -> np.ndarray:
    """Contexts, by a hash of the data alone. An article's paragraphs stay together if there are enough articles."""
    backwards = records[::-1]  # a context belongs to the group of its last record
    texts, places = np.unique(contexts.columns["context_text"][backwards], return_index=True)
    units = contexts.columns["unit"][backwards[places]]
    if len(np.unique(units)) * share < 1:
        units = texts
    ranked = np.unique(units)
    count = min(max(1, round(share * len(ranked))), len(ranked) - 1)  # at least one, and never all
    return texts[np.isin(units, ranked[:count])]
