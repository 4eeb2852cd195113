"""Records of a context and its fields, as tokens and as batches."""

import itertools
from collections.abc import Iterator, Sequence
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

Ids = tuple[int, ...]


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

    @property
    def key(self) -> object:
        """What decides the ids, beside the tokenizer."""
        return "plain"

    def context(self, text: str) -> Ids:
        return self._contexts([text])[0]

    def prompt(self, text: str) -> Ids:
        return self._prompts([text])[0]

    def target(self, text: str) -> Ids:
        return self._targets([text])[0]

    def passages(self, records: Sequence[Record]) -> Iterator[Passage]:
        """With every field. They are tokenized together, on all cores."""
        items = [item for record in records for item in record.fields["fields"]]
        prompts = self._prompts([item["prompt"] for item in items])
        targets = self._targets([item["target"] for item in items])
        fields = map(Field, prompts, targets)
        contexts = self._contexts([record.fields["context"] for record in records])
        for record, context in zip(records, contexts, strict=True):
            yield Passage(context, tuple(itertools.islice(fields, len(record.fields["fields"]))))

    def _contexts(self, texts: Sequence[str]) -> list[Ids]:
        return [(*self.tokenizer.start_ids, *ids) for ids in self.tokenizer.encode_many(texts)]

    def _prompts(self, texts: Sequence[str]) -> list[Ids]:
        return list(map(tuple, self.tokenizer.encode_many(texts)))

    def _targets(self, texts: Sequence[str]) -> list[Ids]:
        return [(*ids, self.end_id) for ids in self.tokenizer.encode_many(texts)]


class ChatFormat(PlainFormat):
    """One user message of context, blank line and prompt, cut where the context ends. The target is the reply."""

    _CUT = "90817263545362718090"  # digits pass through a template's filters unchanged

    def __init__(self, tokenizer: Tokenizer, date: str | None = None) -> None:
        self.template = Template(tokenizer, date=date)
        self.tokenizer = self.template.tokenizer
        self.end_id = self.template.ending.first_id

    @property
    def key(self) -> object:
        return self.template.cache_key

    def _contexts(self, texts: Sequence[str]) -> list[Ids]:
        return self._ids([self._rendered(text, "?").rpartition(self._CUT)[0] for text in texts])

    def _prompts(self, texts: Sequence[str]) -> list[Ids]:
        return self._ids([self._rendered("?", text).partition(self._CUT)[2] for text in texts])

    def _rendered(self, context: str, prompt: str) -> str:
        return self.template.render([{"role": "user", "content": f"{context}{self._CUT}\n\n{prompt}"}], prompt=True)

    def _ids(self, rendered: Sequence[str]) -> list[Ids]:
        return [tuple(ids.tolist()) for ids, _ in self.template.encode(rendered)]


def make_prompt_format(name: str, tokenizer: Tokenizer, date: str | None = None) -> PlainFormat:
    """`name` is a value of --item-layout, and `date` is as for Template."""
    if name == "chat":
        return ChatFormat(tokenizer, date)
    return PlainFormat(tokenizer)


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
