"""Which tokens of a conversation are trained: each assistant turn, through the token at which generation stops."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.data.chat.replies import Reply, ReplyWriter
from treadle.data.chat.templates import Message, Template
from treadle.data.read.dialogues import pair_as_messages
from treadle.data.read.messages import MessageWithFurtherKeys
from treadle.data.read.records import Record
from treadle.errors import InputError

_JOINING_REACH = 64
"""This many characters on each side of a prompt's end show whether a token spans it."""


@dataclass(frozen=True)
class Example:
    text: str
    replies: list[tuple[int, int]]
    """The characters that are trained."""
    joins_prompt: bool = False
    """It has one reply, whose start would change the prompt's last tokens if the two were encoded as one text."""
    thinks_nothing: bool = False
    """A prompt asks for reasoning, and its reply has none."""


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
    writer = ReplyWriter(template, tools, place)
    replies = {}
    for n, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight") != 0 and (n > 0 or _prompts_at_once(writer)):
            replies[n] = writer.reply(messages[:n], message)
    examples = {n: _example_of(reply, template) for n, reply in replies.items()}

    last = len(messages) - 1
    whole = examples[last].text if last in examples else writer.render(messages)
    holds_all = all(whole.startswith(reply.prompt + reply.text) for reply in replies.values())
    if holds_all and not any(example.joins_prompt for example in examples.values()):
        _refuse_dropped_parts(messages, list(replies), writer)
        spans = [example.replies[0] for example in examples.values()]
        return [Example(whole, spans, thinks_nothing=any(reply.thinks_nothing for reply in replies.values()))]
    for n in examples:
        _refuse_dropped_parts(messages[: n + 1], [n], writer)
    return list(examples.values())


def _prompts_at_once(writer: ReplyWriter) -> bool:
    """If the template has no prompt without a message, an opening greeting stays as context."""
    try:
        writer.render([], prompt=True)
    except InputError:
        return False
    return True


def _example_of(reply: Reply, template: Template) -> Example:
    start = len(reply.prompt)
    joins_prompt = False
    if not template.targets_of_version_1:
        prompt_end = template.from_last_special(reply.prompt)[-_JOINING_REACH:]
        [(alone, _)] = template.encode([prompt_end])
        [(joined, _)] = template.encode([prompt_end + reply.text[:_JOINING_REACH]])
        joins_prompt = not np.array_equal(alone, joined[: len(alone)])
    text = reply.prompt + reply.text + reply.after
    return Example(text, [(start, start + len(reply.text))], joins_prompt, reply.thinks_nothing)


def tokenize(examples: Sequence[Example], template: Template) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each example's ids, and True for each that is a target: it overlaps a reply, and is not the first."""
    encoded = template.encode([example.text for example in examples])
    for example, (ids, spans) in zip(examples, encoded, strict=True):
        trained = np.zeros(len(ids), bool)
        for start, stop in example.replies:
            if start < stop:
                trained |= (spans[:, 0] < stop) & (spans[:, 1] > start)
        if example.joins_prompt:
            ids, trained = _with_prompt_as_in_use(example, ids, spans, trained, template)
        trained[:1] = False
        yield ids, trained


def _with_prompt_as_in_use(
    example: Example, ids: np.ndarray, spans: np.ndarray, trained: np.ndarray, template: Template
) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the token that spans the prompt's end, such as two line breaks of which the prompt has the first."""
    start = example.replies[0][0]
    [(prompt, _)] = template.encode([example.text[:start]])
    begun = int((spans[:, 0] < start).sum())  # the tokens that begin in the prompt
    backend: Any = template.tokenizer.backend
    spelled_prompt = "".join(map(backend.id_to_token, prompt.tolist()))
    spelled = "".join(map(backend.id_to_token, ids[:begun].tolist()))
    if spelled.startswith(spelled_prompt):  # the vocabulary's own spelling, to which no leading space is added
        rest = [token.id for token in backend.model.tokenize(spelled.removeprefix(spelled_prompt))]
    else:
        rest = template.tokenizer.encode(example.text[start : spans[begun - 1, 1]])
    new_ids = np.concatenate([prompt, np.array(rest, ids.dtype), ids[begun:]])
    return new_ids, np.concatenate([np.zeros(len(prompt), bool), np.ones(len(rest), bool), trained[begun:]])


def _refuse_dropped_parts(messages: list[Message], trained: list[int], writer: ReplyWriter) -> None:
    """Many templates pass over what they do not know. So mark each part, render, and look for the marks."""
    has_reasoning = any("</think>" in messages[n]["content"] for n in trained)
    if not writer.tools and not has_reasoning and all(map(_is_plain, messages)):
        return
    messages, tools = copy.deepcopy((messages, writer.tools))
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
    writer = replace(writer, tools=tools)
    if len(messages) - 1 in trained:
        reply = writer.reply(messages[:-1], messages[-1])
        text = reply.prompt + reply.text
    else:
        text = writer.render(messages)
    for word, part in parts.items():
        if word not in text:
            raise writer.dropping(part)


def _is_plain(message: Message) -> bool:
    return message.keys() == {"role", "content"} and message["role"] in ("user", "assistant")
