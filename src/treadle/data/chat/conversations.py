"""A source's conversations as tokens and targets in the token store; which are held out, and which dropped."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.data.chat.targets import TARGETS_VERSION, TOO_LONG, Example, examples_within, messages_of, tokenize
from treadle.data.chat.templates import Template
from treadle.data.documents import Extents
from treadle.data.read.records import Kind, ReadOptions, Record, with_distinct_ids
from treadle.data.read.sources import Source
from treadle.data.read.tally import Tally
from treadle.data.tokens.store import Tokens, cached_store
from treadle.data.tokens.store_writer import writing_store
from treadle.errors import InputError
from treadle.settings.limits import MOST_EXAMPLE_CHARACTERS
from treadle.storage.fingerprints import digest

KINDS: tuple[Kind, ...] = ("chat", "pairs")
BATCH_RECORDS = 512
BATCH_CHARACTERS = 2**22
LEAST_LIMIT = 1024
"""Examples of about this many tokens cost so little that they are tokenized whatever the limit."""
_UNTOKENIZED = -1
"""In place of the number of targets, for an example that is far too long. It has no tokens in the store."""
_BEYOND_ANY_LIMIT = 2**31
_THINKS_NOTHING = (
    "a reply without reasoning where the template's prompt asks for it, which teaches the model to skip reasoning. "
    "If the template has a switch, such as --template-kwargs enable_thinking=false, consider it"
)
_COLUMNS = (
    "targets",  # how many tokens are trained
    "hash",  # of the tokens and targets
    "record",  # the number of the record, which may give several examples
    "record_hash",  # of the record's id, else of its content
    "conversation",  # a hash of the messages up to the last reply
    "file",
    "line",
)


class _Tokenized(NamedTuple):
    record_number: int
    record: Record
    ids: np.ndarray
    trained: np.ndarray
    target_count: int


@dataclass(frozen=True)
class ChatExamples:
    documents: Extents
    columns: dict[str, np.ndarray]
    """Each of _COLUMNS, with a value for each example."""
    prefixes: np.ndarray
    """[N, 2] for each reply, a hash of the messages up to it, and its record's value of "conversation"."""
    files: Sequence[str]
    skipped: dict[str, int]
    """Records that never became examples, by what they had."""

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, chosen: np.ndarray) -> ChatExamples:
        columns = {name: values[chosen] for name, values in self.columns.items()}
        prefixes = self.prefixes[np.isin(self.prefixes[:, 1], columns["conversation"])]
        return replace(self, documents=self.documents[chosen], columns=columns, prefixes=prefixes)

    @property
    def lengths(self) -> np.ndarray:
        return np.where(self.columns["targets"] == _UNTOKENIZED, _BEYOND_ANY_LIMIT, self.documents.lengths)

    @property
    def records(self) -> int:
        return len(np.unique(self.columns["record"]))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.columns["hash"].tobytes()).hexdigest()

    def hold_out(self, share: float) -> tuple[ChatExamples, ChatExamples]:
        """The records with the lowest hashes go whole to the second part: at least one, and never the only one."""
        records, first_examples = np.unique(self.columns["record"], return_index=True)
        wanted = math.floor(round(share * len(records), 6))  # 0.29 * 100 is just below 29
        count = min(max(1, wanted), len(records) - 1)
        by_hash = np.argsort(self.columns["record_hash"][first_examples], kind="stable")
        held_out = np.isin(self.columns["record"], records[by_hash[:count]])
        return self[~held_out], self[held_out]

    def usable(self, limit: int) -> ChatExamples:
        return self[(self.lengths <= limit) & (self.columns["targets"] > 0)]

    def place(self, example: int) -> str:
        return f"{self.files[self.columns['file'][example]]}, line {self.columns['line'][example]}"


def open_conversations(
    source: Source, template: Template, options: ReadOptions, limit: int = MOST_EXAMPLE_CHARACTERS
) -> ChatExamples:
    """The caller will drop examples of more than `limit` tokens, so those that are far longer are not tokenized."""
    limit = max(limit, LEAST_LIMIT)
    options = options.for_source(source)
    if options.special_ids:
        template = template.reading_specials()
    if options.reader_version == 1:
        template = template.as_in_version_1()

    def open_store(*also: object) -> Tokens:
        return cached_store(
            source.files,
            template.tokenizer,
            options,
            lambda into: _write(into, source.files, template, options, limit),
            depends_on=(template.cache_key, _COLUMNS, TARGETS_VERSION, *also),
        )

    # One store serves every limit, unless it has left out examples that this one may keep.
    store = open_store()
    if store.notes.get("limit", limit) < limit:
        store = open_store(limit)
    store.check_vocabulary(template.tokenizer.size)  # records of ids may hold any
    columns = {name: store.columns[name] for name in _COLUMNS}
    prefixes = store.columns["prefixes"].reshape(-1, 2)
    return ChatExamples(store.documents(), columns, prefixes, source.files, store.tally.skipped)


def count_dropped(parts: Iterable[ChatExamples], limit: int) -> tuple[dict[str, int], str]:
    """How many examples are dropped for each reason, and the same in words."""
    counts = {"too_long": 0, "no_targets": 0}
    reasons: dict[str, str] = {}
    for part in parts:
        too_long = part.lengths > limit
        no_targets = ~too_long & (part.columns["targets"] == 0)
        for key, words, dropped in (
            ("too_long", f"longer than {limit:,} tokens", too_long),
            ("no_targets", "with no target", no_targets),
        ):
            if dropped.any():
                counts[key] += int(dropped.sum())
                reasons.setdefault(key, f"{words} (the first: {part.place(int(dropped.argmax()))})")
        for reason, count in part.skipped.items():
            key = "no_targets" if reason == "no assistant reply" else reason
            counts[key] = counts.get(key, 0) + count
            reasons.setdefault(key, f"with {reason}")
    return counts, ", ".join(f"{counts[key]:,} {words}" for key, words in reasons.items())


def _write(folder: Path, files: Sequence[str], template: Template, options: ReadOptions, limit: int) -> None:
    last_number = -1
    prefixes: list[int] = []
    with writing_store(folder, files, template.tokenizer) as writer:
        records = with_distinct_ids(writer.records(options), options, writer.tally)
        for number, record, ids, trained, targets in _tokenized(records, template, writer.tally, limit):
            if targets == _UNTOKENIZED:
                writer.notes["limit"] = limit
            example_hash = hashlib.sha256(ids.astype("<u4").tobytes() + trained.tobytes()).hexdigest()
            if number != last_number:  # a record may give several examples
                last_number = number
                prefixes = _prefix_hashes(record)
                for prefix in prefixes:
                    writer.extend_list("prefixes", [prefix, prefixes[-1]])
            writer.add(ids.tolist(), record, trained=trained)
            writer.end_document(
                targets=targets,
                hash=_as_number(example_hash),
                record=number,
                record_hash=_as_number(digest(record.id or record.fields)),
                conversation=prefixes[-1],
                file=writer.file_numbers[record.path],
                line=record.line,
            )
        if not writer.token_count and "limit" in writer.notes:
            raise InputError(
                f"{files[0]} has no example left: every one is far longer than the limit, and is dropped. "
                "Shorten the conversations, or raise --seq-len, up to the model's context."
            )
        if not writer.token_count:
            raise InputError(f"{template.name} gives no text for {files[0]}. Give another with --template FILE.")


def _tokenized(records: Iterable[Record], template: Template, tally: Tally, limit: int) -> Iterator[_Tokenized]:
    """The records' examples, which are tokenized in batches."""
    waiting: list[tuple[int, Record, Example]] = []
    characters = 0
    for number, record in enumerate(records):
        if record.kind == "ids" or len(waiting) >= BATCH_RECORDS or characters > BATCH_CHARACTERS:
            yield from _encoded(waiting, template)
            waiting = []
            characters = 0
        if record.kind == "ids":
            ids, trained = _as_tokenized(record)
            yield _Tokenized(number, record, ids, trained, int(trained.sum()))
            continue
        examples = examples_within(record, template, limit)
        if any(example.thinks_nothing for example in examples):
            tally.remark(_THINKS_NOTHING, tally.files.index(record.path), record.line)
        for example in examples:
            waiting.append((number, record, example))
            # One that is too long has no text, but its record is held.
            characters += BATCH_CHARACTERS if example is TOO_LONG else len(example.text)
    yield from _encoded(waiting, template)


def _encoded(waiting: list[tuple[int, Record, Example]], template: Template) -> Iterator[_Tokenized]:
    tokenized = tokenize([example for _, _, example in waiting], template)
    for (number, record, example), (ids, trained) in zip(waiting, tokenized, strict=True):
        target_count = _UNTOKENIZED if example is TOO_LONG else int(trained.sum())
        yield _Tokenized(number, record, ids, trained, target_count)


def _as_tokenized(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """A record of ids is an example as it stands. Without a mask, every token but the first is trained."""
    ids = np.array(record.fields["input_ids"])
    return ids, np.array(record.fields.get("trained", np.arange(len(ids)) > 0))


def _prefix_hashes(record: Record) -> list[int]:
    """Of the conversation up to each reply. Which replies are trained makes no difference."""
    if record.kind == "ids":
        return [_as_number(digest(record.fields["input_ids"]))]
    so_far = digest(record.fields.get("tools"))
    hashes = []
    for message in messages_of(record):
        so_far = digest(so_far, message["role"], message.get("content"), message.get("tool_calls"))
        if message["role"] == "assistant":
            hashes.append(_as_number(so_far))
    return hashes or [_as_number(so_far)]


def _as_number(hex_digest: str) -> int:
    """As much of it as fits in a signed 64-bit column."""
    return int(hex_digest[:15], 16)
