"""Records of a context and its fields: which are held out, their tokens, and the groups in which they run."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from treadle.batch import Batch
from treadle.data.chat.templates import Template
from treadle.data.read.records import Record
from treadle.data.stream import Rows
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.seeds import numpy_generator
from treadle.storage.fingerprints import digest

Ids = tuple[int, ...]
RecordSets = dict[str, list[Record]]
"""By source."""


class Field(NamedTuple):
    prompt: Ids
    target: Ids
    """With the end token."""

    @property
    def slots(self) -> int:
        """The end token is predicted, and never read."""
        return len(self.prompt) + len(self.target) - 1


class Passage(NamedTuple):
    """A record in tokens."""

    context: Ids
    fields: tuple[Field, ...]


def split_records(
    sources: RecordSets, given: RecordSets, share: float, tally: Counter[str]
) -> tuple[RecordSets, RecordSets]:
    """Those to train on and those to evaluate on: the `given` ones, those marked val, or else a `share` of the rest."""
    for records in (*sources.values(), *given.values()):
        _check_ids(records)
    everything = list(itertools.chain(*sources.values()))
    held_out_contexts = set()
    if share and not any(_split(record) == "val" for record in everything):
        unmarked = [record for record in everything if record.split is None]
        held_out_contexts = _held_out(unmarked, share)

    train: RecordSets = {name: [] for name in sources}
    val: RecordSets = {name: [] for name in [*sources, *given]}
    tally["ignored_records"] = 0
    for name, records in sources.items():
        for record in records:
            split = _split(record)
            if not split:
                split = "val" if record.fields["context"] in held_out_contexts else "train"
            if split == "train":
                train[name].append(record)
            elif split == "val":
                val[name].append(record)
            else:
                tally["ignored_records"] += 1
    for name, records in given.items():
        val[name] += [record for record in records if _split(record) != "train"]
    _check_disjoint(train, val)
    return train, val


def _split(record: Record) -> str | None:
    return record.split.strip().lower() if record.split else None


def _check_disjoint(train: RecordSets, val: RecordSets) -> None:
    trained = {record.fields["context"]: record for record in itertools.chain(*train.values())}
    for record in itertools.chain(*val.values()):
        twin = trained.get(record.fields["context"])
        if twin is not None:
            raise InputError(
                f"{record.place}: this context is held out, and also trained on ({twin.place}). Put both in one split."
            )


def _check_ids(records: Iterable[Record]) -> None:
    first: dict[str, Record] = {}
    for record in records:
        if record.id is not None and first.setdefault(record.id, record) is not record:
            raise InputError(
                f"{record.place}: the id {record.id!r} is repeated from {first[record.id].place}. "
                "Give each record its own, or leave ids out."
            )


def _held_out(records: Sequence[Record], share: float) -> set[str]:
    """Contexts, by a hash of the data alone. An article's paragraphs stay together if there are enough articles."""
    units = {record.fields["context"]: record.group or record.fields["context"] for record in records}
    if len(set(units.values())) * share < 1:
        units = {context: context for context in units}
    ranked = sorted(set(units.values()), key=digest)
    count = min(max(1, round(share * len(ranked))), len(ranked) - 1)  # at least one, and never all
    chosen = set(ranked[:count])
    return {context for context, unit in units.items() if unit in chosen}


class PlainFormat:
    """Context, prompt and target are tokenized apart, so a record's fields share exactly the same context ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.eos_id is None:
            raise InputError(
                f"The tokenizer {tokenizer.name} has no end-of-sequence token to close a target with. "
                "Name one as eos_token in its tokenizer_config.json."
            )
        self.tokenizer = tokenizer
        self.end_id = tokenizer.eos_id

    def context(self, text: str) -> Ids:
        return (*self.tokenizer.start_ids, *self.tokenizer.encode(text))

    def prompt(self, text: str) -> Ids:
        return tuple(self.tokenizer.encode(text))

    def target(self, text: str) -> Ids:
        return (*self.tokenizer.encode(text), self.end_id)


class ChatFormat(PlainFormat):
    """One user message of context, blank line and prompt, cut where the context ends. The target is the reply."""

    _CUT = "90817263545362718090"  # digits pass through a template's filters unchanged

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = Template(tokenizer)
        self.tokenizer = self.template.tokenizer
        self.end_id = self.template.ending.first_id

    def context(self, text: str) -> Ids:
        return self._ids(self._rendered(text, "?").rpartition(self._CUT)[0])

    def prompt(self, text: str) -> Ids:
        return self._ids(self._rendered("?", text).partition(self._CUT)[2])

    def _rendered(self, context: str, prompt: str) -> str:
        return self.template.render([{"role": "user", "content": f"{context}{self._CUT}\n\n{prompt}"}], prompt=True)

    def _ids(self, rendered: str) -> Ids:
        ids, _ = next(self.template.encode([rendered]))
        return tuple(ids.tolist())


def make_prompt_format(name: str, tokenizer: Tokenizer) -> PlainFormat:
    """`name` is a value of --item-layout."""
    return {"plain": PlainFormat, "chat": ChatFormat}[name](tokenizer)


def tokenize(
    records: Iterable[Record], prompt_format: PlainFormat, max_item_tokens: int, skip_bad: bool, tally: Counter[str]
) -> list[Passage]:
    """The fields that are kept and fit. None is cut short."""
    passages = []
    for record in records:
        context = prompt_format.context(record.fields["context"])
        fields = []
        for number, texts in enumerate(record.fields["fields"], 1):
            field = Field(prompt_format.prompt(texts["prompt"]), prompt_format.target(texts["target"]))
            if not texts["keep"]:
                tally["not_kept"] += 1
            elif not context or not field.prompt:
                if not skip_bad:
                    empty = f"the prompt of field {number}" if context else "the context"
                    raise InputError(
                        f"{record.place}: {empty} is empty, and needs at least one token. "
                        "Fill it in, or pass over such fields with --skip-bad-records."
                    )
                tally["empty"] += 1
            elif len(context) + len(field.prompt) + len(field.target) > max_item_tokens:
                tally["too_long"] += 1
            else:
                fields.append(field)
                tally.update(items=1, target_tokens=len(field.target))
        if fields:
            passages.append(Passage(context, tuple(fields)))
    return passages


def cost(passages: Sequence[Passage]) -> int:
    """Slots, once contexts and rows are each padded to their longest."""
    rows = [field.slots for passage in passages for field in passage.fields]
    return len(passages) * max(len(passage.context) for passage in passages) + len(rows) * max(rows)


def group(passages: Iterable[Passage], budget: int) -> list[list[Passage]]:
    """Whole records of like length, as many as the budget allows. One that is over it runs by itself."""
    merged: dict[Ids, list[Passage]] = {}
    for passage in passages:  # a table with a line for each field repeats its contexts
        same = merged.setdefault(passage.context, [])
        if same:
            both = Passage(passage.context, same[-1].fields + passage.fields)
            if cost([both]) <= budget:
                same[-1] = both
                continue
        same.append(passage)
    groups: list[list[Passage]] = []
    for passage in sorted(itertools.chain(*merged.values()), key=_lengths):
        if groups and cost([*groups[-1], passage]) <= budget:
            groups[-1].append(passage)
        else:
            groups.append([passage])
    return groups


def _lengths(passage: Passage) -> tuple[int, int]:
    return len(passage.context), max(field.slots for field in passage.fields)


def as_batch(passages: Sequence[Passage]) -> Batch:
    """A row for each field, with positions that go on from its context's length, and each context once."""
    contexts = {ids: n for n, ids in enumerate(dict.fromkeys(passage.context for passage in passages))}
    items = [(passage.context, field) for passage in passages for field in passage.fields]
    rows = Batch.of_documents([(field.prompt + field.target)[:-1] for _, field in items])
    targets = torch.zeros_like(rows.targets)
    weights = torch.zeros_like(rows.weights)
    for row, (_, field) in enumerate(items):
        written = slice(len(field.prompt) - 1, field.slots)
        targets[row, written] = torch.tensor(field.target)
        weights[row, written] = 1
    starts = torch.tensor([len(context) for context, _ in items])
    return replace(
        rows,
        targets=targets,
        weights=weights,
        positions=torch.where(rows.real, rows.positions + starts[:, None], rows.positions),
        prefix=Batch.of_documents(list(contexts)),
        prefix_rows=torch.tensor([contexts[context] for context, _ in items]),
    )


@dataclass(frozen=True)
class Groups(Rows):
    groups: Sequence[Sequence[Passage]]
    indivisible = True

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, indices: np.ndarray) -> Batch:
        return as_batch([passage for index in indices for passage in self.groups[index]])


def random_groups(vocab_size: int, budget: int, max_item_tokens: int) -> Groups:
    """Stands in for data in a plan or a benchmark: four fields a context, which cost as much as it does."""
    field_slots = max(2, min(budget, max_item_tokens, 512) // 8)
    generator = numpy_generator(0, "passages")

    def ids(length: int) -> Ids:
        return tuple(generator.integers(vocab_size, size=length).tolist())

    def passage() -> Passage:
        context = ids(4 * field_slots)
        prompt_length = field_slots // 2
        target_length = field_slots - prompt_length + 1  # the end token takes no slot
        return Passage(context, tuple(Field(ids(prompt_length), ids(target_length)) for _ in range(4)))

    passages_per_group = max(1, budget // (8 * field_slots))
    groups = []
    for _ in range(64):
        groups.append([passage() for _ in range(passages_per_group)])
    return Groups(groups)
