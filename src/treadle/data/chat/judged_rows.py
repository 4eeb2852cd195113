"""Replies that are judged, each after its prompt: as tokens in the token store, and as rows."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from treadle.batch import Batch
from treadle.data.chat.judged import Tokenized, reply_examples, tokenize_replies
from treadle.data.chat.targets import TARGETS_VERSION, Example
from treadle.data.chat.templates import Template, TooLong
from treadle.data.documents import Extents
from treadle.data.packing import Packed
from treadle.data.read.records import ReadOptions, Record
from treadle.data.read.sources import Source
from treadle.data.stream import Rows
from treadle.data.tokens.store import cached_store
from treadle.data.tokens.store_writer import StoreWriter, writing_store
from treadle.errors import InputError
from treadle.storage.fingerprints import as_number, digest

BATCH_RECORDS = 256
_COLUMNS = (
    "hash",  # of the tokens and targets
    "prompt",  # a hash of the prompt's messages and tools
    "targets",  # how many tokens are trained
    "record",  # the number of the record, which a pair's two replies share
    "good",  # 1 for a chosen or a good reply
    "margin",  # the bits of a float64
    "file",
    "line",
)


@dataclass(frozen=True)
class Replies:
    """A document for each reply. Of pairs, each chosen one comes just before its rejected one."""

    documents: Extents
    columns: dict[str, np.ndarray]
    """Each of _COLUMNS, with a value for each reply."""
    files: Sequence[str]
    paired: bool

    def __len__(self) -> int:
        """In pairs, or else in replies."""
        return len(self.documents) // self.sides

    def __getitem__(self, chosen: np.ndarray) -> Replies:
        """Some of the pairs, or else of the replies."""
        replies = self.by_row(np.arange(len(self.documents)))[chosen].flatten()
        columns = {name: values[replies] for name, values in self.columns.items()}
        return replace(self, documents=self.documents[replies], columns=columns)

    @property
    def sides(self) -> int:
        return 2 if self.paired else 1

    @property
    def lengths(self) -> np.ndarray:
        """[N, sides], each with its prompt."""
        return self.by_row(self.documents.lengths)

    @property
    def prompts(self) -> np.ndarray:
        return self.columns["prompt"][:: self.sides]

    @property
    def margins(self) -> np.ndarray:
        return self.columns["margin"].view(np.float64)

    @property
    def fingerprint(self) -> str:
        content = np.stack([self.columns[name] for name in ("hash", "good", "margin")])
        return hashlib.sha256(content.tobytes()).hexdigest()

    def by_row(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, self.sides)

    def unpaired(self) -> Replies:
        """Each pair as two records, with all the chosen ones first."""
        if not self.paired:
            return self
        return replace(self, paired=False)[np.argsort(1 - self.columns["good"], kind="stable")]

    def place(self, row: int) -> str:
        reply = row * self.sides
        return f"{self.files[self.columns['file'][reply]]}, line {self.columns['line'][reply]}"


def open_replies(source: Source, template: Template, options: ReadOptions) -> Replies:
    options = options.for_source(source)
    if options.special_ids:
        template = template.reading_specials()
    store = cached_store(
        source.files,
        template.tokenizer,
        options,
        lambda into: _write(into, source.files, template, options),
        depends_on=(template.cache_key, _COLUMNS, TARGETS_VERSION),
    )
    columns = {name: store.columns[name] for name in _COLUMNS}
    return Replies(store.documents(), columns, source.files, paired=store.notes["kind"] == "preference")


def _write(folder: Path, files: Sequence[str], template: Template, options: ReadOptions) -> None:
    with writing_store(folder, files, template.tokenizer) as writer:
        numbered = enumerate(writer.records(options))
        while batch := list(itertools.islice(numbered, BATCH_RECORDS)):
            by_record = [_examples(writer, record, template) for _, record in batch]
            tokenized = iter(tokenize_replies(list(itertools.chain(*by_record)), template))
            for (number, record), examples in zip(batch, by_record, strict=True):
                if examples:
                    _add(writer, number, record, [next(tokenized) for _ in examples])


def _examples(writer: StoreWriter, record: Record, template: Template) -> list[Example]:
    try:
        return reply_examples(record, template)
    except TooLong:
        writer.tally.skip("a conversation that is far too long", writer.file_numbers[record.path], record.line)
        return []


def _add(writer: StoreWriter, number: int, record: Record, replies: list[Tokenized]) -> None:
    if writer.notes.setdefault("kind", record.kind) != record.kind:
        raise InputError(
            f"{record.place}: pairs and labelled replies are mixed. Give each kind as a source of its own."
        )
    file = writer.file_numbers[record.path]
    hashes = [as_number(ids.astype("<u4").tobytes() + trained.tobytes()) for ids, trained in replies]
    # The reader has compared the texts. A template or a tokenizer may still make two of them equal.
    if len(set(hashes)) < len(hashes):
        writer.tally.skip("two equal replies", file, record.line)
        return
    if not all(trained.any() for _, trained in replies):
        writer.tally.skip("an empty reply", file, record.line)
        return
    messages = [(message["role"], message["content"], message.get("tool_calls")) for message in record.fields["prompt"]]
    prompt = as_number(digest(messages, record.fields.get("tools")).encode())
    for side, (ids, trained) in enumerate(replies):
        writer.add(ids.tolist(), record, trained=trained)
        writer.end_document(
            hash=hashes[side],
            prompt=prompt,
            targets=int(trained.sum()),
            record=number,
            good=int(record.fields.get("label", side == 0)),
            margin=int(np.float64(record.fields.get("margin", 0)).view(np.int64)),
            file=file,
            line=record.line,
        )


class ReplyRows(Rows):
    """A row is a pair, which no cut separates, or one labelled reply. A batch is as wide as its longest row.

    Each slot has these extras of its reply: `reply`, its number among all of the run's; `good`; and `margin`.
    """

    def __init__(self, replies: Replies, first_reply: int = 0) -> None:
        self.replies = replies
        self.first_reply = first_reply
        self.margins = replies.margins

    def __len__(self) -> int:
        return len(self.replies)

    def origin(self, index: int) -> dict[str, Any]:
        return {"row": index, "record": self.replies.place(index)}

    def take(self, indices: np.ndarray) -> Batch:
        replies = self.replies
        members = indices[:, None] * replies.sides + np.arange(replies.sides)  # [B, sides]
        width = int(replies.documents.lengths[members].sum(1).max())
        batch = Packed(replies.documents, width, rows=members.tolist()).take(np.arange(len(indices)))
        reply_of_slot = np.take_along_axis(members, batch.documents.clamp(min=0).numpy(), 1)  # [B, T]
        extras = {
            "reply": torch.from_numpy(self.first_reply + reply_of_slot),
            "good": torch.from_numpy(replies.columns["good"][reply_of_slot] == 1),
            "margin": torch.from_numpy(self.margins[reply_of_slot]).float(),
        }
        return replace(batch, groups=torch.zeros_like(batch.documents), extras=extras)


def last_slots(batch: Batch) -> torch.Tensor:
    """[B, T] True at each document's last token."""
    goes_on = batch.documents == batch.documents.roll(-1, 1)
    goes_on[:, -1] = False
    return batch.real & ~goes_on


def sums_by_document(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """values [B, T] -> [N], in the order of the documents. The values must be 0 at padding."""
    ends = last_slots(batch).flatten()
    documents_before = ends.cumsum(0) - ends.long()
    sums = values.new_zeros(int(ends.sum()) + 1)  # the one more takes the padding after the last document
    return sums.index_add(0, documents_before, values.flatten())[:-1]
