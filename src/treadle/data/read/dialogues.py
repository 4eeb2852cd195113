"""Records that a model learns to reply from: chats, and pairs of a prompt and an answer."""

import re
from typing import Any

from treadle.data.read.account import Account
from treadle.data.read.decoding import Malformed
from treadle.data.read.messages import (
    ONLY_TEXT,
    is_trained_reply,
    read_messages,
    read_system_prompt,
    read_tools,
    take_reasoning,
)
from treadle.data.read.names import folded
from treadle.data.read.tally import EMPTY_PROMPT
from treadle.data.read.values import (
    Fields,
    NothingToLearn,
    as_flag,
    as_text,
    from_cell,
    holds_something,
    required_text,
)

_MESSAGES_IN_A_CELL = re.compile(r'\[\s*\{\s*("content"\s*:.*)?"(role|from)"\s*:\s*"(system|user|human|assistant|gpt)"')
_PLAIN_PAIR = {"prompt", "instruction", "question", "input", "context", "answer", "id", "split", "group"}
"""A row with no other known field needs no further look."""


def read_chat(row: Account) -> Fields:
    _check_supervised(row)
    return _chat(row, earlier_turns(row) + conversation_of(row))


def read_pair(row: Account) -> Fields:
    """A pair, or a chat where a pair cannot hold all of it, as with a system prompt or a history."""
    is_plain = row.found.keys() <= _PLAIN_PAIR
    if not is_plain:
        _check_supervised(row)
    prompt = prompt_of(row)
    answer = row.take("answer")
    if isinstance(prompt, list) or is_messages(answer):
        messages = as_turns(prompt)
        for message in messages:
            if message["role"] == "assistant":
                message["weight"] = 0  # only the answer is trained on
        return _chat(row, earlier_turns(row) + messages + reply_of(row, "answer", answer))

    pair = {"prompt": prompt, "answer": required_text(answer, "answer")}
    if not prompt.strip():
        row.remarks.append(EMPTY_PROMPT)
    if is_plain:
        return pair
    chat = _chat(row, earlier_turns(row) + pair_as_messages(pair))
    return pair if chat == {"messages": pair_as_messages(pair)} else chat


def pair_as_messages(pair: Fields) -> list[Fields]:
    return [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair["answer"]}]


def is_messages(value: Any) -> bool:
    """A message or a list of them, as opposed to text."""
    return isinstance(value, list | dict)


def _messages_from_cell(value: Any) -> Any:
    """Text stays text, unless it is the JSON of a list of messages."""
    if isinstance(value, str) and _MESSAGES_IN_A_CELL.match(value):
        return from_cell(value)
    return value


def conversation_of(row: Account) -> list[Fields]:
    """The record's `messages`."""
    row.refuse("context", "holds a context beside the messages. Put it in the message that it belongs to")
    return read_messages(row, row.column("messages"), row.take("messages"))


def prompt_of(row: Account) -> str | list[Fields]:
    """Messages; or the instruction, the question, then the input and the context, with a blank line between."""
    fields = ["prompt"]
    if "instruction" in row and "prompt" not in row.columns.given:
        fields = ["instruction", "question"]  # a `prompt` beside them is a rendering of the whole example
    elif "prompt" not in row:
        fields = []
    elif "question" in row.columns.given:
        fields.append("question")

    parts: list[str] = []
    for field in [*fields, "input"]:
        value = row.take(field)
        if field == "prompt":
            value = _messages_from_cell(value)
        if not is_messages(value):
            text = as_text(value, field)
            if text.strip() or (text and not parts and field != "input"):
                parts.append(text)
        elif value and not parts:
            for other in ("input", "context"):
                row.refuse(other, "lies beside a prompt of messages. Put it in the message that it belongs to")
            return read_messages(row, row.column(field), value)
        elif value:
            raise Malformed(f"the {row.column(field)} is a {type(value).__name__}, not text. Make it a string")
    return "\n\n".join(parts + passages_of(row))


def passages_of(row: Account) -> list[str]:
    """The texts of the record's context, which may be a list."""
    passages = []
    for column, value in row.take_all("context").items():
        for passage in value if isinstance(value, list) else [value]:
            if isinstance(passage, dict | list):
                raise row.refusal(column, "holds a context that is not text. Make it a string")
            passages.append(as_text(passage, column))
    return passages


def as_turns(prompt: str | list[Fields]) -> list[Fields]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def reply_of(row: Account, field: str, value: Any) -> list[Fields]:
    """`value` was taken from that field. Text is one turn of the assistant."""
    value = _messages_from_cell(value)
    if is_messages(value):
        return read_messages(row, row.column(field), value)
    return [{"role": "assistant", "content": as_text(value, field)}]


def earlier_turns(row: Account) -> list[Fields]:
    """The record's history: lists of a prompt and its reply, or messages."""
    messages = []
    for column, value in row.take_all("history").items():
        try:
            turns = from_cell(value)
        except Malformed:
            turns = value
        if not isinstance(turns, list) or not all(map(_is_earlier_turn, turns)):
            raise row.refusal(column, "is not a list of earlier turns. Write it as [[PROMPT, REPLY], ...]")
        for turn in turns:
            if isinstance(turn, dict):
                messages += read_messages(row, column, turn)
            else:
                messages += pair_as_messages({"prompt": as_text(turn[0], column), "answer": as_text(turn[1], column)})
    return messages


def _is_earlier_turn(turn: Any) -> bool:
    return isinstance(turn, dict) or (isinstance(turn, list) and len(turn) == 2)


def with_system_prompt(row: Account, messages: list[Fields]) -> list[Fields]:
    if "system" not in row:
        return messages
    first = {"role": "system", "content": read_system_prompt(row)}
    if not first["content"].strip() or messages[:1] == [first]:
        return messages
    return [first, *messages]


def template_fields(row: Account) -> Fields:
    """What the chat template is given beside the messages."""
    fields: Fields = {}
    if tools := read_tools(row):
        fields["tools"] = tools
    for column, value in row.take_all("chat_template_kwargs").items():
        variables = from_cell(value)
        if not isinstance(variables, dict):
            raise row.refusal(column, "is not an object. Write it as {NAME: VALUE}")
        fields["chat_template_kwargs"] = variables
    return fields


def add_reasoning(row: Account, messages: list[Fields]) -> None:
    """Reasoning beside the answer belongs to the last reply."""
    replies = [message for message in messages if message["role"] == "assistant"]
    if not replies:
        return
    reasoning = take_reasoning(row)
    inline_reasoning = replies[-1]["content"].rpartition("</think>")[0]
    if reasoning.strip() in inline_reasoning:  # there is none, or the reply holds it already
        return
    if replies[-1].setdefault("reasoning_content", reasoning) != reasoning:
        raise row.refusal(row.column("reasoning_content"), "holds a second reasoning, and a reply has one")


def refuse_other_kinds(row: Account) -> None:
    """Fields without which a prompt or its reply would lose its meaning."""
    row.refuse("media", ONLY_TEXT)
    row.refuse("choices", "holds multiple choices, without which the answer means nothing. `treadle eval` takes them")


def refuse_preferences(row: Account) -> None:
    row.refuse("chosen", "makes this preference data, which `treadle train preference` takes")


def check_weight(row: Account) -> None:
    """A whole record is trained or not."""
    for column, value in row.left("weight").items():
        if as_flag(value) is None:
            raise row.refusal(column, f"gives the record the weight {value!r:.40}, and only 0 and 1 are supported")
        if not as_flag(value):
            raise NothingToLearn(f"a {column.strip()} of 0")
    if not holds_something(row.peek("input_ids")):  # else the mask belongs to those, which are not used either
        row.refuse("loss_mask", "holds a mask, and a dialogue has one for each message. Give each reply a weight")


def _check_supervised(row: Account) -> None:
    refuse_other_kinds(row)
    refuse_preferences(row)
    check_weight(row)
    for column, value in (row.left("label") | row.left("kto_tag")).items():
        if folded(column) != "category" and as_flag(value) is False:
            raise NothingToLearn(f"a {column.strip()} that is false, which marks a bad reply")


def _chat(row: Account, messages: list[Fields]) -> Fields:
    if "reasoning_content" in row:
        add_reasoning(row, messages)
    if not any(map(is_trained_reply, messages)):
        raise NothingToLearn("no assistant reply")
    for message in messages:
        if not message["content"] and message["role"] == "user" and EMPTY_PROMPT not in row.remarks:
            row.remarks.append(EMPTY_PROMPT)
    return {"messages": with_system_prompt(row, messages), **template_fields(row)}
