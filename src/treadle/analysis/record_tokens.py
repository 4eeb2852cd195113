"""Records as a model would see them: their ids, and which of those are trained."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers.decoders import DecodeStream

from treadle.data.chat import judged
from treadle.data.chat.targets import examples_of, tokenize
from treadle.data.chat.templates import Template
from treadle.data.read.kinds import DIALOGUES
from treadle.data.read.records import ReadOptions, Record
from treadle.data.tokens.encode import documents
from treadle.data.tokens.special_text import reading_specials
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError
from treadle.storage.hub import locate


@dataclass
class Tokenized:
    """A dialogue, whose examples follow one another, or a document."""

    record: Record
    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    """Of a long document, these two may hold only the start."""
    lengths: list[int] = field(default_factory=list)
    """Of each example, whole."""
    targets: int = 0
    side: str = ""
    """Of a pair, which reply this is: chosen or rejected."""


class RecordTokenizer:
    def __init__(
        self,
        model: str,
        template_file: str | None,
        special_ids: bool,
        kept_ids: int | None,
        variables: Mapping[str, Any],
    ) -> None:
        """Of a document, only about the first `kept_ids` are kept, or with None all."""
        self.model = model
        self.tokenizer = _tokenizer_of(model)
        self.template_file = template_file
        self.variables = variables
        self.special_ids = special_ids
        self.kept_ids = kept_ids

    def tokenize(self, records: Iterable[Record]) -> Iterator[Tokenized]:
        for kind, neighbours in itertools.groupby(records, key=lambda record: record.kind):
            if kind in DIALOGUES:
                yield from map(self._dialogue, neighbours)
            elif kind in judged.KINDS:
                yield from itertools.chain.from_iterable(map(self._judged, neighbours))
            elif self.template_file or self.variables or kind not in ("text", "ids", "labelled"):
                raise SettingsError(
                    "--init shows dialogues, or documents without a template. For other data, use treadle check RECIPE."
                )
            elif kind == "labelled":
                yield from self._labelled(neighbours)
            else:
                yield from self._documents(neighbours)

    def texts(self, ids: list[int]) -> list[str]:
        """A character that takes several tokens goes with the last of them."""
        if self.tokenizer is None:
            return [f"{token} " for token in ids]
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self.tokenizer.backend, token) or "" for token in ids]

    def _text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{self.model} has no tokenizer. Give a model that has one.")
        return self.tokenizer

    @functools.cached_property
    def _template(self) -> Template:
        template = Template(self._text_tokenizer(), self.variables, self.template_file)
        return template.reading_specials() if self.special_ids else template

    def _judged(self, record: Record) -> Iterator[Tokenized]:
        replies = judged.tokenize_replies(judged.reply_examples(record, self._template), self._template)
        sides = ("chosen", "rejected") if record.kind == "preference" else ("",)
        for side, (ids, trained) in zip(sides, replies, strict=True):
            yield Tokenized(record, ids.tolist(), trained.tolist(), [len(ids)], int(trained.sum()), side)

    def _dialogue(self, record: Record) -> Tokenized:
        dialogue = Tokenized(record)
        for ids, trained in tokenize(examples_of(record, self._template), self._template):
            dialogue.ids += ids.tolist()
            dialogue.trained += trained.tolist()
            dialogue.lengths.append(len(ids))
        dialogue.targets = sum(dialogue.trained)
        return dialogue

    def _labelled(self, records: Iterable[Record]) -> Iterator[Tokenized]:
        """A classifier trains on the label, and on no token."""
        tokenizer = self._text_tokenizer()
        if self.special_ids:
            tokenizer = reading_specials(tokenizer)
        for record in records:
            ids = tokenizer.backend.encode(record.fields["text"], record.fields.get("text_pair")).ids
            yield Tokenized(record, ids, [False] * len(ids), [len(ids)])

    def _documents(self, records: Iterable[Record]) -> Iterator[Tokenized]:
        """Without a mask, every token is a target but the first."""
        document = None
        options = ReadOptions(special_ids=self.special_ids)
        for ids, ends_document, record in documents(records, self.tokenizer, options):
            trained = record.fields.get("trained") or [True] * len(ids)
            if document is None:
                document = Tokenized(record, lengths=[0])
                trained = [False, *trained[1:]][: len(ids)]
            document.lengths[0] += len(ids)
            document.targets += sum(trained)
            if self.kept_ids is None or len(document.ids) < self.kept_ids:
                document.ids += ids
                document.trained += trained
            if ends_document:
                yield document
                document = None


def _tokenizer_of(model: str) -> Tokenizer | None:
    if (locate(model, weights=False) / "tokenizer.json").exists():  # then no weights need be downloaded
        return Tokenizer.load(model)
    from treadle.run.finding import find_model  # it imports torch

    return find_model(model).tokenizer
