"""A source's conversations as tokens and targets on disk, cached by content; which are held out, and which dropped."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from treadle.data.chat.targets import examples_of, tokenize
from treadle.data.chat.templates import Template
from treadle.data.packing import Extents
from treadle.data.read.records import Kind, ReadOptions, Record, Tally, read_records
from treadle.data.read.sources import Source, fingerprint
from treadle.errors import InputError
from treadle.storage.cache import cached, digest
from treadle.storage.files import read_json, write_json

FORMAT_VERSION = 1
KINDS: tuple[Kind, ...] = ("chat", "pairs")
BATCH_RECORDS = 512
_ROW = np.dtype([(name, "<i8") for name in ("start", "length", "targets", "hash", "record", "lot", "file", "line")])
"""Of an example. `hash` is of its tokens and targets. `lot` is a hash of its record's id, else of the content."""


@dataclass(frozen=True)
class Examples:
    ids: np.ndarray
    trained: np.ndarray
    table: np.ndarray
    """A row for each example."""
    files: Sequence[str]
    skipped: dict[str, int]
    """Records that never became examples, by what they had."""

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, chosen: np.ndarray) -> Examples:
        return replace(self, table=self.table[chosen])

    @property
    def documents(self) -> Extents:
        return Extents(self.ids, self.table["start"], self.table["length"], self.trained)

    @property
    def records(self) -> int:
        return len(np.unique(self.table["record"]))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.table["hash"].tobytes()).hexdigest()

    def hold_out(self, share: float) -> tuple[Examples, Examples]:
        """The records with the lowest lots go whole to the second part: at least one, and never the only one."""
        records, first = np.unique(self.table["record"], return_index=True)
        count = min(max(1, math.floor(round(share * len(records), 6))), len(records) - 1)
        held = np.isin(self.table["record"], records[np.argsort(self.table["lot"][first], kind="stable")[:count]])
        return self[~held], self[held]

    def usable(self, limit: int) -> Examples:
        return self[(self.table["length"] <= limit) & (self.table["targets"] > 0)]

    def place(self, example: int) -> str:
        return f"{self.files[self.table['file'][example]]}, line {self.table['line'][example]}"


def open_conversations(source: Source, template: Template, options: ReadOptions) -> Examples:
    settled = (template.tokenizer.fingerprint, template.sources, template.variables, options)
    key = digest(FORMAT_VERSION, fingerprint(source.files), *settled)
    folder = cached("conversations", key, lambda into: _write(into, list(source.files), template, options))
    ids, trained = (np.memmap(folder / name, kind, "r") for name, kind in (("ids.bin", "<u4"), ("trained.bin", "?")))
    skipped = read_json(folder / "conversations.json")["skipped"]
    return Examples(ids, trained, np.fromfile(folder / "examples.bin", _ROW), source.files, skipped)


def account(parts: Iterable[Examples], limit: int) -> tuple[dict[str, int], str]:
    """How many examples are dropped for each reason, and the same in words."""
    counts = {"too_long": 0, "no_targets": 0}
    reasons: dict[str, str] = {}
    for part in parts:
        long = part.table["length"] > limit
        for key, words, dropped in (
            ("too_long", f"longer than {limit:,} tokens", long),
            ("no_targets", "with no target", ~long & (part.table["targets"] == 0)),
        ):
            if dropped.any():
                counts[key] += int(dropped.sum())
                reasons.setdefault(key, f"{words} (the first: {part.place(int(dropped.argmax()))})")
        for reason, count in part.skipped.items():
            key = "no_targets" if reason == "no assistant reply" else reason
            counts[key] = counts.get(key, 0) + count
            reasons.setdefault(key, f"with {reason}")
    return counts, ", ".join(f"{counts[key]:,} {words}" for key, words in reasons.items())


def _write(folder: Path, files: list[str], template: Template, options: ReadOptions) -> None:
    tally, start, places = Tally(), 0, {file: number for number, file in enumerate(files)}
    records = enumerate(_with_distinct_ids(read_records(files, options, tally), options, tally))
    with (
        (folder / "ids.bin").open("wb") as all_ids,
        (folder / "trained.bin").open("wb") as all_trained,
        (folder / "examples.bin").open("wb") as table,
    ):
        while batch := list(itertools.islice(records, BATCH_RECORDS)):
            found = [(n, record, example) for n, record in batch for example in examples_of(record, template)]
            encoded = tokenize([example for _, _, example in found], template)
            for (number, record, _), (ids, trained) in zip(found, encoded, strict=True):
                stored = ids.astype("<u4").tobytes(), trained.tobytes()
                all_ids.write(stored[0])
                all_trained.write(stored[1])
                same, lot = hashlib.sha256(b"".join(stored)).hexdigest(), digest(record.id or record.fields)
                row = (start, len(ids), trained.sum(), int(same[:15], 16), number, int(lot[:15], 16))
                table.write(np.array((*row, places[record.path], record.line), _ROW).tobytes())
                start += len(ids)
    if not start:
        raise InputError(f"{template.name} gives no text for {files[0]}. Give another with --template FILE.")
    write_json(folder / "conversations.json", {"format_version": FORMAT_VERSION, "skipped": tally.skipped})


def _with_distinct_ids(records: Iterable[Record], options: ReadOptions, tally: Tally) -> Iterator[Record]:
    seen: dict[str, str] = {}
    for record in records:
        if record.id not in seen:
            seen |= {} if record.id is None else {record.id: record.place}
            yield record
        elif options.skip_bad_records:
            tally.skip("a repeated id", record.place)
        else:
            raise InputError(
                f"{record.place}: the id {record.id!r} is repeated from {seen[record.id]}. Give each record its own "
                "or none, or pass over the later ones with --skip-bad-records."
            )
