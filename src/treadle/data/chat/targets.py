"""Which tokens of a conversation are trained: each assistant turn with its end marker, found by rendering prefixes."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.data.chat.templates import Message, Template
from treadle.data.read.records import Record
from treadle.errors import InputError

_UNDERSTOOD = {"role", "from", "content", "value", "weight", "tool_calls", "function_call", "tool_call_id"}


@dataclass(frozen=True)
class Example:
    text: str
    replies: list[tuple[int, int]]
    """The characters that are trained."""


def messages_of(record: Record) -> list[Message]:
    """A pair is two turns. A message keeps the further keys that it was stored with, which a template may read."""
    fields = record.fields
    if record.kind == "pairs":
        return [{"role": "user", "content": fields["prompt"]}, {"role": "assistant", "content": fields["answer"]}]
    messages = [dict(message) for message in fields["messages"]]
    # From the end, because the reader may have put a system prompt first.
    for message, original in zip(reversed(messages), reversed(_raw_messages(record)), strict=False):
        further = {}
        for key, value in original.items():
            if value is not None and key.strip().casefold() not in _UNDERSTOOD:
                further[key] = value
                message.setdefault(key, value)
        reasoning = further.get("thinking") or further.get("reasoning")
        if reasoning:
            message.setdefault("reasoning_content", str(reasoning))
    return messages


def _raw_messages(record: Record) -> list[Message]:
    row = record.raw or {}
    for key in ("messages", "conversations"):
        if isinstance(row.get(key), list):
            return row[key]
    return []


def examples_of(record: Record, template: Template) -> list[Example]:
    """One for the conversation; or one for each reply, if the template rewrites a turn once others follow it."""
    messages = messages_of(record)
    tools = record.fields.get("tools")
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
            for key in ("thinking", "reasoning"):
                if key in message:
                    message[key] = message["reasoning_content"]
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
