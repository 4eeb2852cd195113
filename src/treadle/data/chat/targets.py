"""Which tokens of a conversation are trained: each assistant turn with its end marker, found by rendering prefixes."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.data.chat.templates import Message, Template
from treadle.data.read.dialogues import pair_as_messages
from treadle.data.read.messages import MessageWithFurtherKeys
from treadle.data.read.records import Record
from treadle.errors import InputError


@dataclass(frozen=True)
class Example:
    text: str
    replies: list[tuple[int, int]]
    """The characters that are trained."""


def messages_of(record: Record) -> list[Message]:
    """A pair is two turns. A message keeps the further keys that it was stored with, which a template may read."""
    if record.kind == "pairs":
        return pair_as_messages(record.fields)
    return [_with_further_keys(message) for message in record.fields["messages"]]


def _with_further_keys(message: Message) -> Message:
    if isinstance(message, MessageWithFurtherKeys):
        return message.further | message
    return dict(message)


def examples_of(record: Record, template: Template) -> list[Example]:
    """One for the conversation; or one for each reply, if the template rewrites a turn once others follow it."""
    messages = messages_of(record)
    tools = record.fields.get("tools")
    template = template.with_variables(record.fields.get("chat_template_kwargs"))
    place = record.place if record.id is None else f"{record.place} (id {record.id})"
    turns = {}
    for n, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        try:
            before = template.render(messages[:n], tools, prompt=True, place=place)
        except InputError:
            if n > 0:
                raise
            continue  # an opening greeting, and a template that has no prompt without a message: it stays as context
        through = template.render(messages[: n + 1], tools, place=place)
        if not through.rstrip().startswith(before):
            raise InputError(
                f"{place}: {template.name} opens a reply in one way when it prompts for it and in another in message "
                f"{n + 1}, so the model would train on what it is never asked. Set the template's variables with "
                "--template-kwargs (template_kwargs), or give another with --template FILE."
            )
        turns[n] = Example(through, [(len(before), len(through.rstrip()))])

    last = len(messages) - 1
    if last in turns:
        whole = turns[last].text
    else:
        whole = template.render(messages, tools, place=place)
    if all(whole.startswith(turn.text.rstrip()) for turn in turns.values()):
        _refuse_dropped_parts(messages, tools, list(turns), template, place)
        return [Example(whole, [turn.replies[0] for turn in turns.values()])]
    for n in turns:
        _refuse_dropped_parts(messages[: n + 1], tools, [n], template, place)
    return list(turns.values())


def tokenize(examples: Sequence[Example], template: Template) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each example's ids, and True for each that is a target: it overlaps a reply, and is not the first."""
    encoded = template.encode([example.text for example in examples])
    for example, (ids, spans) in zip(examples, encoded, strict=True):
        trained = np.zeros(len(ids), bool)
        for start, stop in example.replies:
            if start < stop:
                trained |= (spans[:, 0] < stop) & (spans[:, 1] > start)
        trained[:1] = False
        yield ids, trained


def _refuse_dropped_parts(
    messages: list[Message], tools: Any, trained: list[int], template: Template, place: str
) -> None:
    """Many templates pass over what they do not know. So mark each part, render, and look for the marks."""
    has_reasoning = any("</think>" in messages[n]["content"] for n in trained)
    if not tools and not has_reasoning and all(map(_is_plain, messages)):
        return
    messages, tools = copy.deepcopy((messages, tools))
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        word = f"zq{len(parts)}qz"
        parts[word] = part
        return word

    for n, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            call["function"]["name"] += mark("tool calls")
            call["function"]["arguments"]["mark"] = mark("arguments of the tool calls")
        if n in trained and "reasoning_content" in message:
            message["reasoning_content"] += mark("reasoning")
        if n in trained and "</think>" in message["content"]:
            message["content"] = message["content"].replace("</think>", mark("reasoning") + "</think>", 1)
        if message["content"].strip() and (n in trained or message["role"] != "assistant"):
            message["content"] += mark(f"text of message {n + 1} ({message['role']})")
    for tool in tools or ():
        described = tool["function"] if isinstance(tool.get("function"), dict) else tool
        described["description"] = str(described.get("description") or "") + mark("list of tools")
    text = template.render(messages, tools, place=place)
    for word, part in parts.items():
        if word not in text:
            raise InputError(
                f"{place}: {template.name} would drop the {part} of this conversation. "
                "Give one that keeps all of it: --template FILE, or --template default."
            )


def _is_plain(message: Message) -> bool:
    return message.keys() == {"role", "content"} and message["role"] in ("user", "assistant")
