"""Which tokens of a conversation are trained: each assistant turn, through the token at which generation stops."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.data.chat.endings import Message
from treadle.data.chat.locating import Located, Locator
from treadle.data.chat.replies import Reply, ReplyWriter
from treadle.data.chat.templates import Template, too_long
from treadle.data.read.dialogues import pair_as_messages
from treadle.data.read.messages import MessageWithFurtherKeys
from treadle.data.read.records import Record
from treadle.errors import InputError
from treadle.settings.limits import MOST_EXAMPLE_CHARACTERS, MOST_MESSAGES

TARGETS_VERSION = 2
"""Raise it when a conversation would give other ids or targets, so that the cache is filled again."""
_JOINING_REACH = 64
"""This many characters on each side of a prompt's end show whether a token spans it."""
_BATCH_CHARACTERS = 2**20
_PIECE_CHARACTERS = 2**14
_CHARACTERS_PER_TOKEN = 8
"""More than in usual text, so that this is seldom tokenized twice."""
_FAR = 2
"""A text is far too long at this many times the limit. Nearer to it, only its exact tokens tell."""


@dataclass(frozen=True)
class Example:
    text: str
    replies: list[tuple[int, int]]
    """The characters that are trained."""
    joins_prompt: bool = False
    """It has one reply, whose start would change the prompt's last tokens if the two were encoded as one text."""
    thinks_nothing: bool = False
    """A prompt asks for reasoning, and its reply has none."""


TOO_LONG = Example("", [])
"""Stands for an example that is so far beyond the limit that it is not worth its tokenizing."""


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
    examples = examples_within(record, template, MOST_EXAMPLE_CHARACTERS)
    if any(example is TOO_LONG for example in examples):
        raise too_long(record.place)
    return examples


def examples_within(record: Record, template: Template, most_tokens: int) -> list[Example]:
    """The same, with TOO_LONG in place of each that is far longer than `most_tokens`."""
    messages = messages_of(record)
    if len(messages) > MOST_MESSAGES:
        return [TOO_LONG]
    template = template.with_variables(record.fields.get("chat_template_kwargs"))
    place = record.place if record.id is None else f"{record.place} (id {record.id})"
    writer = ReplyWriter(template, record.fields.get("tools"), place)
    trained = []
    for n, message in enumerate(messages):
        is_wanted = message["role"] == "assistant" and message.get("weight") != 0
        if is_wanted and (n > 0 or _prompts_at_once(writer)):
            trained.append(n)
    # Templates drop earlier reasoning, but keep the rest of each message.
    kept_texts = [message["content"].rpartition("</think>")[2] for message in messages]
    reach = _count_within(kept_texts, template, most_tokens)
    locator = Locator(writer, messages)

    whole = _as_one_example(locator, trained, reach)
    if whole is not None:
        if reach < len(messages) or _is_far_too_long(whole, template, most_tokens):
            return [TOO_LONG]
        _refuse_dropped_parts(messages, set(trained), writer)
        return [whole]
    examples = []
    for n in trained:
        example = _example_of(locator.reply(n), template) if n < reach else TOO_LONG
        if example is TOO_LONG or _is_far_too_long(example, template, most_tokens):
            examples.append(TOO_LONG)
        else:
            _refuse_dropped_parts(messages[: n + 1], {n}, writer)
            examples.append(example)
    return examples


def _is_far_too_long(example: Example, template: Template, most_tokens: int) -> bool:
    return _count_within([example.text], template, most_tokens) == 0


def _count_within(texts: Sequence[str], template: Template, most_tokens: int) -> int:
    """How many of the texts, from the first on, are not yet far too long together. It tokenizes no more than those."""
    usual_length = _FAR * most_tokens * _CHARACTERS_PER_TOKEN
    if sum(map(len, texts)) <= min(usual_length, MOST_EXAMPLE_CHARACTERS):
        return len(texts)
    characters = 0
    tokens = 0
    for count, text in enumerate(texts):
        characters += len(text)
        if characters > MOST_EXAMPLE_CHARACTERS:
            return count
        for start in range(0, len(text), _PIECE_CHARACTERS):
            [(ids, _)] = template.encode([text[start : start + _PIECE_CHARACTERS]])
            tokens += len(ids)
            if tokens > _FAR * most_tokens:
                return count
    return len(texts)


def _as_one_example(locator: Locator, trained: list[int], reach: int) -> Example | None:
    """None unless the conversation's text holds every reply as it was prompted and written."""
    template = locator.writer.template
    if trained:
        locator.reply(trained[0])  # a refusal should name the first message that it holds for
    last = len(locator.messages) - 1
    if last in trained:
        reply = locator.reply(last)
        text = reply.prompt + reply.text + reply.after
    else:
        text = locator.writer.render(locator.messages)
    places: list[Located] = []
    for found in locator.locate(trained, text, reach):
        if found is None or _joins_prompt(text, found.start, found.stop, template):
            return None
        places.append(found)
    spans = [(found.start, found.stop) for found in places]
    return Example(text, spans, thinks_nothing=any(found.thinks_nothing for found in places))


def _prompts_at_once(writer: ReplyWriter) -> bool:
    """If the template has no prompt without a message, an opening greeting stays as context."""
    try:
        writer.render([], prompt=True)
    except InputError:
        return False
    return True


def _example_of(reply: Reply, template: Template) -> Example:
    text = reply.prompt + reply.text + reply.after
    start = len(reply.prompt)
    stop = start + len(reply.text)
    return Example(text, [(start, stop)], _joins_prompt(text, start, stop, template), reply.thinks_nothing)


def _joins_prompt(text: str, start: int, stop: int, template: Template) -> bool:
    """Whether the reply text[start:stop] would change the last tokens of its prompt."""
    if template.targets_of_version_1:
        return False
    prompt_end = template.from_last_special(text[max(0, start - _JOINING_REACH) : start])
    [(alone, _)] = template.encode([prompt_end])
    [(joined, _)] = template.encode([prompt_end + text[start : min(stop, start + _JOINING_REACH)]])
    return not np.array_equal(alone, joined[: len(alone)])


def tokenize(examples: Sequence[Example], template: Template) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each example's ids, and True for each that is a target: it overlaps a reply, and is not the first."""
    for batch in _batches(examples):
        encoded = template.encode([example.text for example in batch])
        for example, (ids, spans) in zip(batch, encoded, strict=True):
            trained = _overlapping(spans, example)
            if example.joins_prompt:
                ids, trained = _with_prompt_as_in_use(example, ids, spans, trained, template)
            trained[:1] = False
            yield ids, trained


def _batches(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """The tokenizer holds over 100 bytes for each character of a batch."""
    batch = []
    characters = 0
    for example in examples:
        batch.append(example)
        characters += len(example.text)
        if characters > _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _overlapping(spans: np.ndarray, example: Example) -> np.ndarray:
    """spans [N, 2] -> [N], True for each that overlaps a reply."""
    replies = sorted((start, stop) for start, stop in example.replies if start < stop)
    beyond = len(example.text) + 1
    starts, stops = np.array([*replies, (beyond, beyond)]).T
    following = np.searchsorted(stops, spans[:, 0], side="right")  # the first reply that ends after the span's start
    return spans[:, 1] > starts[following]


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


def _refuse_dropped_parts(messages: list[Message], trained: set[int], writer: ReplyWriter) -> None:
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
    shown = set(re.findall(r"zq\d+qz", text))
    for word, part in parts.items():
        if word not in shown:
            raise writer.dropping(part)


def _is_plain(message: Message) -> bool:
    return message.keys() == {"role", "content"} and message["role"] in ("user", "assistant")
