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
    messages, row = [dict(message) for message in fields["messages"]], record.raw or {}
    stored: list[Message] = next(
        (row[key] for key in ("messages", "conversations") if isinstance(row.get(key), list)), []
    )
    for message, original in zip(reversed(messages), reversed(stored), strict=False):  # a system prompt may lead
        further = {k: v for k, v in original.items() if v is not None and k.strip().casefold() not in _UNDERSTOOD}
        message |= further | message
        if reasoning := next((further[key] for key in ("thinking", "reasoning") if further.get(key)), None):
            message.setdefault("reasoning_content", str(reasoning))
    return messages


def examples_of(record: Record, template: Template) -> list[Example]:
    """One for the conversation; or one for each reply, if the template rewrites a turn once others follow it."""
    messages, tools = messages_of(record), record.fields.get("tools")
    place = record.place + ("" if record.id is None else f" (id {record.id})")
    turns = {}
    for n, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        try:
            before = template.render(messages[:n], tools, prompt=True, place=place)
        except InputError:
            if n:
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
    whole = turns[last].text if (last := len(messages) - 1) in turns else template.render(messages, tools, place=place)
    if all(whole.startswith(turn.text.rstrip()) for turn in turns.values()):
        _refuse_losses(messages, tools, list(turns), template, place)
        return [Example(whole, [turn.replies[0] for turn in turns.values()])]
    for n in turns:
        _refuse_losses(messages[: n + 1], tools, [n], template, place)
    return list(turns.values())


def tokenize(examples: Sequence[Example], template: Template) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each example's ids, and True for each that is a target: it overlaps a reply, and is not the first."""
    for example, (ids, spans) in zip(examples, template.encode([e.text for e in examples]), strict=True):
        trained = np.zeros(len(ids), bool)
        for start, stop in example.replies:
            trained |= (spans[:, 0] < stop) & (spans[:, 1] > start) & (start < stop)
        trained[:1] = False
        yield ids, trained


def _refuse_losses(messages: list[Message], tools: Any, trained: list[int], template: Template, place: str) -> None:
    """Many templates pass over what they do not know. So mark each part, render, and look for the marks."""
    plain = (m.keys() == {"role", "content"} and m["role"] in ("user", "assistant") for m in messages)
    if not tools and all(plain) and not any("</think>" in messages[n]["content"] for n in trained):
        return
    messages, tools = copy.deepcopy((messages, tools))
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        parts[word := f"zq{len(parts)}qz"] = part
        return word

    for n, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            call["function"]["name"] += mark("tool calls")
            call["function"]["arguments"]["mark"] = mark("arguments of the tool calls")
        if n in trained and "reasoning_content" in message:
            message["reasoning_content"] += mark("reasoning")
            message |= {key: message["reasoning_content"] for key in ("thinking", "reasoning") if key in message}
        if n in trained and "</think>" in message["content"]:
            message["content"] = message["content"].replace("</think>", mark("reasoning") + "</think>", 1)
        if message["content"].strip() and (n in trained or message["role"] != "assistant"):
            message["content"] += mark(f"text of message {n + 1} ({message['role']})")
    for tool in tools or ():
        described = tool["function"] if isinstance(tool.get("function"), dict) else tool
        described["description"] = f"{described.get('description') or ''}{mark('list of tools')}"
    text = template.render(messages, tools, place=place)
    if lost := next((part for word, part in parts.items() if word not in text), None):
        raise InputError(
            f"{place}: {template.name} would drop the {lost} of this conversation. "
            "Give one that keeps all of it: --template FILE, or --template default."
        )
