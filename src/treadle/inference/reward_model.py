"""Using a reward model: a score for each reply, read at its end marker."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.data.chat.judged import reply_examples, tokenize_replies
from treadle.data.chat.judged_rows import last_slots
from treadle.data.chat.templates import Message, Template
from treadle.data.documents import Extents
from treadle.data.packing import Packed, next_fit
from treadle.data.read.datasets import sources_to_score
from treadle.data.read.records import ReadOptions, Record
from treadle.errors import InputError
from treadle.inference.base import USUAL_LENGTH, LoadedModel
from treadle.inference.rows import Scored, every_row, scored_rows
from treadle.models.base import Model

PAIR_COLUMNS = ("chosen_score", "rejected_score")


def scores_at_ends(model: Model, batch: Batch, hidden: Tensor) -> Tensor:
    """[N] each document's score. It is computed in fp32, as half precision would round close scores to a tie."""
    with torch.autocast(hidden.device.type, enabled=False):
        return hidden[last_slots(batch)].float() @ model.head().weight[0].float()


class RewardModel(LoadedModel):
    def rewards(self, conversations: Sequence[Sequence[Message]]) -> list[float | None]:
        """The score of the assistant's reply with which each ends. None for one that is longer than the context."""
        template = self._template(self.inference_defaults.get("special_tokens") == "ids")
        documents = []
        for number, messages in enumerate(conversations, 1):
            documents += _documents(Record("chat", {"messages": list(messages)}, "conversations", number), template)
        return self._scores(documents)

    def score_rows(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[Scored]:
        """A pair gets `chosen_score` and `rejected_score`, and any other record the `score` of its last reply."""
        self._check_loops(loops)
        settings = self._settings(data, options, seq_len=1)  # unused: each record is read whole
        template = self._template(settings.special_tokens == "ids")
        options_to_read = ReadOptions.of(settings, "preference", "chat", "pairs")
        score = functools.partial(self._score_records, template, loops)
        for source in sources_to_score(settings):
            yield from scored_rows(every_row([source], options_to_read), score, ())

    def _score_records(self, template: Template, loops: int | None, records: list[Record]) -> Iterator[dict[str, Any]]:
        by_record = []
        errors = {}
        for number, record in enumerate(records):
            try:
                by_record.append(_documents(record, template))
            except InputError as error:
                by_record.append([])
                errors[number] = str(error).removeprefix(f"{record.place}: ")
        scores = iter(self._scores([ids for documents in by_record for ids in documents], loops))
        for number, (record, documents) in enumerate(zip(records, by_record, strict=True)):
            names = PAIR_COLUMNS if record.kind == "preference" else ("score",)
            own = [next(scores) for _ in documents]
            if None in own:
                errors[number] = (
                    f"the record is longer than the model's context of {self.model.context_length:,} tokens"
                )
            if number in errors:
                yield dict.fromkeys(names) | {"error": errors[number]}
            else:
                yield dict(zip(names, own, strict=True))

    def _template(self, special_ids: bool) -> Template:
        return self.template.reading_specials() if special_ids else self.template

    @functools.cached_property
    def template(self) -> Template:
        if self.tokenizer is None:
            raise InputError("This reward model has no tokenizer. Give one with --tokenizer.")
        return Template(self.tokenizer, self.inference_defaults.get("template_kwargs"))

    @torch.no_grad()
    def _scores(self, documents: Sequence[np.ndarray], loops: int | None = None) -> list[float | None]:
        fits = [len(ids) <= (self.model.context_length or len(ids)) for ids in documents]
        if not any(fits):
            return [None] * len(documents)
        extents = Extents.of(documents)[np.array(fits)]
        width = max(USUAL_LENGTH, int(extents.lengths.max()))
        rows = Packed(extents, width, rows=next_fit(extents.lengths, width))
        scores = []
        for row in range(len(rows)):
            batch = replace(rows.take(np.array([row])).trimmed(), loops=loops).to(self.device)
            with self.computing(cached=False):
                scores += scores_at_ends(self.model, batch, self.model(batch).hidden).tolist()
        if not np.isfinite(scores).all():
            raise InputError("The reward model's scores are not finite. Check its weights, or give --precision fp32.")
        in_order = iter(scores)
        return [next(in_order) if fit else None for fit in fits]


def _documents(record: Record, template: Template) -> list[np.ndarray]:
    return [ids for ids, _ in tokenize_replies(reply_examples(record, template), template)]
