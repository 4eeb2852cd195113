"""Talking to a decoder, and scoring conversations with it, through the template that it was trained with."""

from __future__ import annotations

import functools
import itertools
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from treadle.data.chat.conversations import KINDS, account, open_conversations
from treadle.data.chat.targets import messages_of
from treadle.data.chat.templates import Message, Template
from treadle.data.packing import Packed
from treadle.data.read.records import ReadOptions, Record
from treadle.data.read.sources import Source
from treadle.data.stream import Rows
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, notice
from treadle.settings.run import Settings

if TYPE_CHECKING:
    from treadle.inference.decoder import LoadedDecoder


class Conversation:
    """The messages so far, which each reply sees and joins."""

    def __init__(self, loaded: LoadedDecoder, system: str | None = None, **variables: Any) -> None:
        """`variables` are for the template, beside those that it was trained with."""
        if loaded.model.task != "decoder":
            raise InputError(f"Only a decoder can chat, not this {loaded.model.task}. Use `treadle sample` or `score`.")
        self.loaded, self.template = loaded, Template(_tokenizer(loaded), _variables(loaded) | variables)
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._kept = len(self.messages)
        question = {"role": "user", "content": "Hello"}
        if system and "zqz" not in self.template.render([{"role": "system", "content": "zqz"}, question], prompt=True):
            raise InputError(f"{self.template.name} drops a system prompt. Put it in your first message instead.")

    def reply(self, text: str, **sampling: Any) -> Iterator[str]:
        """The answer to a user's message, piece by piece. Takes max_tokens, temperature, top_p, seed and loops."""
        end_id, answer = self.template.end_id, {"role": "assistant", "content": ""}
        self.messages.append({"role": "user", "content": text})
        ids = self.loaded.generate_ids(self._prompt(), **sampling)
        self.messages.append(answer)
        for piece in self.loaded.as_text(itertools.takewhile(lambda token: token != end_id, ids)):
            answer["content"] += piece
            yield piece

    def _prompt(self) -> list[int]:
        """Whole exchanges are forgotten, oldest first, so that the prompt keeps its form."""
        while True:
            ids = self.template.ids(self.messages, prompt=True)
            if len(ids) < (self.loaded.model.context_length or sys.maxsize) or len(self.messages) <= self._kept + 1:
                return ids
            del self.messages[self._kept : self._kept + 2]
            notice("The conversation has outgrown the model's context, so its oldest exchange is forgotten.")


def conversation_rows(loaded: LoadedDecoder, source: Source, settings: Settings) -> Rows:
    """At the model's own length, all that it can take, unless its run had to leave out long examples too."""
    examples = open_conversations(source, _template(loaded), ReadOptions.of(settings, *KINDS))
    seq_len = limit = settings.seq_len or 1
    if seq_len == loaded.inference_defaults.get("seq_len"):
        limit = loaded.inference_defaults.get("max_example_len", sys.maxsize)
    limit = min(limit, loaded.model.context_length or limit)
    kept, (counts, dropped) = examples.usable(limit).documents, account([examples], limit)
    advice = " A longer --seq-len keeps more, up to the model's context." * bool(counts["too_long"])
    if not len(kept):
        raise InputError(f"{source.name} has no example left to score: dropped {dropped}.{advice}")
    if dropped:
        notice(f"Scoring {len(kept):,} examples of {source.name}; dropped {dropped}.{advice}")
    return Packed(kept, max(seq_len, int(kept.lengths.max())))


def conversation_ids(loaded: LoadedDecoder, record: Record) -> list[int]:
    return _template(loaded).ids(messages_of(record), record.fields.get("tools"), place=record.place)


def _template(loaded: LoadedDecoder) -> Template:
    return _cached_template(_tokenizer(loaded), json.dumps(_variables(loaded)))


@functools.lru_cache(1)
def _cached_template(tokenizer: Tokenizer, variables: str) -> Template:
    return Template(tokenizer, json.loads(variables))


def _variables(loaded: LoadedDecoder) -> dict[str, Any]:
    return loaded.inference_defaults.get("template_kwargs", {})


def _tokenizer(loaded: LoadedDecoder) -> Tokenizer:
    if loaded.tokenizer is None:
        raise InputError("Conversations are text, and the model has no tokenizer. Name one with --tokenizer.")
    return loaded.tokenizer
