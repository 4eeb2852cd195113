"""Which tokens are trained in a reply that is judged: one side of a pair, or a reply with a label."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.data.chat.targets import Example, examples_of, messages_of, tokenize
from treadle.data.chat.templates import Template
from treadle.data.read.records import Kind, Record
from treadle.errors import InputError

KINDS: tuple[Kind, ...] = ("preference", "unpaired")

Tokenized = tuple[np.ndarray, np.ndarray]
"""The ids of a prompt and its reply, up to the reply's last target; and which of them are targets."""


def reply_examples(record: Record, template: Template) -> list[Example]:
    """A pair's chosen and rejected reply, or the one reply of another record. Turns in the prompt are context."""
    if record.kind == "preference":
        conversations = [(record.fields["prompt"], record.fields[side]) for side in ("chosen", "rejected")]
    elif record.kind == "unpaired":
        conversations = [(record.fields["prompt"], record.fields["completion"])]
    else:
        messages = messages_of(record)
        if not messages or messages[-1]["role"] != "assistant":
            raise InputError(f"{record.place}: the conversation does not end with a reply. Add the one to score.")
        conversations = [(messages[:-1], messages[-1:])]
    examples = []
    for prompt, reply in conversations:
        examples.append(_example(record, messages_of(_as_chat(record, prompt)), reply, template))
    return examples


def _as_chat(record: Record, messages: list[Any]) -> Record:
    return replace(record, kind="chat", fields=record.fields | {"messages": messages})


def _example(record: Record, prompt: list[Any], reply: list[Any], template: Template) -> Example:
    context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
    examples = examples_of(_as_chat(record, context + reply), template)
    if len(examples) > 1:
        raise InputError(
            f"{record.place}: a reply has several turns, and {template.name} rewrites a turn once others follow it, "
            "so no one text holds them as they were written. Give --template default, or keep one turn of each reply."
        )
    return examples[0]


def tokenize_replies(examples: Sequence[Example], template: Template) -> list[Tokenized]:
    """Whitespace after the end marker is left out, so a reply's last token is that marker."""
    replies = []
    for ids, trained in tokenize(examples, template):
        length = int(np.flatnonzero(trained).max(initial=0)) + 1
        replies.append((ids[:length], trained[:length]))
    return replies
