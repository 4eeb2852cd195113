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
from treadle.storage.cache import digest

Ids = tuple[int, ...]
Sets = dict[str, list[Record]]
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


def split_records(sources: Sets, given: Sets, share: float, tally: Counter[str]) -> tuple[Sets, Sets]:
    """Those to train on and those to evaluate on: the `given` ones, those marked val, or else a `share` of the rest."""
    for records in (*sources.values(), *given.values()):
        _check_ids(records)
    everything = [record for records in sources.values() for record in records]
    marked = any(_split(record) == "val" for record in everything)
    chosen = set() if marked or not share else _held_out([r for r in everything if r.split is None], share)

    def side(record: Record) -> str:
        return _split(record) or ("val" if record.fields["context"] in chosen else "train")

    train, val = ({name: [r for r in sources[name] if side(r) == s] for name in sources} for s in ("train", "val"))
    tally["ignored_records"] = sum(side(record) not in ("train", "val") for record in everything)
    val |= {name: val.get(name, []) + [r for r in given[name] if _split(r) != "train"] for name in given}
    trained = {record.fields["context"]: record for records in train.values() for record in records}
    for record in itertools.chain(*val.values()):
        if (twin := trained.get(record.fields["context"])) is not None:
            raise InputError(
                f"{record.place}: this context is held out, and also trained on ({twin.place}). Put both in one split."
            )
    return train, val


def _split(record: Record) -> str | None:
    return record.split and record.split.strip().lower()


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
    chosen = set(ranked[: min(max(1, round(share * len(ranked))), len(ranked) - 1)])
    return {context for context, unit in units.items() if unit in chosen}


class Plain:
    """Context, prompt and target are tokenized apart, so a record's fields share exactly the same context ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.eos_id is None:
            raise InputError(
                f"The tokenizer {tokenizer.name} has no end-of-sequence token to close a target with. "
                "Name one as eos_token in its tokenizer_config.json."
            )
        self.tokenizer, self.end_id = tokenizer, tokenizer.eos_id

    def context(self, text: str) -> Ids:
        return (*self.tokenizer.start_ids, *self.tokenizer.encode(text))

    def prompt(self, text: str) -> Ids:
        return tuple(self.tokenizer.encode(text))

    def target(self, text: str) -> Ids:
        return (*self.tokenizer.encode(text), self.end_id)


class Chat(Plain):
    """One user message of context, blank line and prompt, cut where the context ends. The target is the reply."""

    _CUT = "90817263545362718090"  # digits pass through a template's filters unchanged

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = Template(tokenizer)
        self.tokenizer, self.end_id = self.template.tokenizer, self.template.end_id

    def context(self, text: str) -> Ids:
        return self._ids(self._rendered(text, "?").rpartition(self._CUT)[0])

    def prompt(self, text: str) -> Ids:
        return self._ids(self._rendered("?", text).partition(self._CUT)[2])

    def _rendered(self, context: str, prompt: str) -> str:
        return self.template.render([{"role": "user", "content": f"{context}{self._CUT}\n\n{prompt}"}], prompt=True)

    def _ids(self, rendered: str) -> Ids:
        return tuple(next(self.template.encode([rendered]))[0].tolist())


LAYOUTS = {"plain": Plain, "chat": Chat}


def tokenize(
    records: Iterable[Record], layout: Plain, max_item_tokens: int, skip_bad: bool, tally: Counter[str]
) -> list[Passage]:
    """The fields that are kept and fit. None is cut short."""
    passages = []
    for record in records:
        context, fields = layout.context(record.fields["context"]), []
        for number, stored in enumerate(record.fields["fields"], 1):
            field = Field(layout.prompt(stored["prompt"]), layout.target(stored["target"]))
            if not stored["keep"]:
                tally["not_kept"] += 1
            elif not (context and field.prompt):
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
        if same and cost([both := passage._replace(fields=same[-1].fields + passage.fields)]) <= budget:
            same[-1] = both
        else:
            same.append(passage)
    groups: list[list[Passage]] = []
    for passage in sorted(itertools.chain(*merged.values()), key=lambda p: (len(p.context), _longest(p))):
        if groups and cost([*groups[-1], passage]) <= budget:
            groups[-1].append(passage)
        else:
            groups.append([passage])
    return groups


def _longest(passage: Passage) -> int:
    return max(field.slots for field in passage.fields)


def as_batch(passages: Sequence[Passage]) -> Batch:
    """A row for each field, with positions that go on from its context's length, and each context once."""
    contexts = {ids: n for n, ids in enumerate(dict.fromkeys(passage.context for passage in passages))}
    items = [(passage.context, field) for passage in passages for field in passage.fields]
    rows = Batch.of_documents([(field.prompt + field.target)[:-1] for _, field in items])
    targets, weights = torch.zeros_like(rows.targets), torch.zeros_like(rows.weights)
    for row, (_, field) in enumerate(items):
        written = slice(len(field.prompt) - 1, field.slots)
        targets[row, written], weights[row, written] = torch.tensor(field.target), 1
    starts = torch.tensor([len(context) for context, _ in items])
    return replace(
        rows,
        targets=targets,
        weights=weights,
        positions=rows.positions + starts[:, None] * rows.real,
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
    row, draw = max(2, min(budget, max_item_tokens, 512) // 8), numpy_generator(0, "passages")

    def ids(length: int) -> Ids:
        return tuple(draw.integers(vocab_size, size=length).tolist())

    def passage() -> Passage:
        return Passage(ids(4 * row), tuple(Field(ids(row // 2), ids(row - row // 2 + 1)) for _ in range(4)))

    return Groups([[passage() for _ in range(max(1, budget // (8 * row)))] for _ in range(64)])
