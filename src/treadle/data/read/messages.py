"""The one parser of messages: OpenAI's, ShareGPT's, Gemini's, Anthropic's and LLaMA-Factory's."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from treadle.data.read.account import Account
from treadle.data.read.decoding import Malformed
from treadle.data.read.json_files import parse_json
from treadle.data.read.names import folded
from treadle.data.read.values import Fields, as_flag, as_objects, as_text, holds_something, listed

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "toolresponse", "functionresponse"), "tool"),
}
ONLY_TEXT = "holds an image, audio or video, and only text is supported"

_CALLING_ROLES = ("functioncall", "toolcall")
"""A turn with such a role is the assistant's, and its content is one call or a list of them."""
_SYSTEM_MESSAGE_IN_A_CELL = re.compile(r'\{\s*("role"\s*:\s*"system"|"parts"\s*:\s*\[)')
_TEXT_PARTS = ("", "text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")


class MessageWithFurtherKeys(dict):
    """A message that was stored with keys such as `name`. They are not in the record, but a template may read them."""

    further: Fields


@dataclass
class _Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Fields] = field(default_factory=list)
    results: list[Fields] = field(default_factory=list)
    """Messages of tools. Gemini and Anthropic keep them within the user's turn."""


def read_messages(owner: Account, name: str, value: Any) -> list[Fields]:
    """`value` is one message or a list, and was taken from the column `name`."""
    messages = []
    for raw in as_objects(value, name):
        message = _usual_message(raw) if owner.naming.has_usual_messages else None
        if message is not None:
            messages.append(message)
        else:
            messages += _message(owner.within(name, raw, owner.naming.message))
    return messages


def _usual_message(raw: Fields) -> Fields | None:
    """A shortcut for the forms that most messages have, where every key is used. `_message` gives the same."""
    is_sharegpt = "from" in raw
    stored_role = raw.get("from" if is_sharegpt else "role")
    content = raw.get("value" if is_sharegpt else "content")
    if type(stored_role) is not str or type(content) is not str or stored_role not in ROLES:
        return None
    message: Fields = {"role": ROLES[stored_role], "content": content}
    if len(raw) == 2:
        return message
    if len(raw) > 3:
        return None
    call_id = raw.get("tool_call_id")
    if call_id and type(call_id) is str:
        return message | {"tool_call_id": call_id}
    calls = raw.get("tool_calls")
    if calls and type(calls) is list and all(map(_is_usual_call, calls)):
        message["tool_calls"] = [_call_record(call["id"], **call["function"]) for call in calls]
        return message
    return None


def _is_usual_call(call: Any) -> bool:
    if type(call) is not dict or len(call) != 3 or call.get("type") != "function" or type(call.get("id")) is not str:
        return False
    function = call.get("function")
    return type(function) is dict and function.keys() == {"name", "arguments"} and type(function["name"]) is str


def read_system_prompt(row: Account) -> str:
    """Text, a list of parts, or Gemini's message."""
    name = row.column("system")
    value = row.take("system")
    if isinstance(value, str) and _SYSTEM_MESSAGE_IN_A_CELL.match(value):
        value = parse_json(value)
    if not isinstance(value, dict):
        return _only_text(row, name, value)
    if "content" not in row.naming.message.find(tuple(value)):
        return _only_text(row, name, [value])  # one part
    message = row.within(name, value, row.naming.message)
    message.take("role")
    return _only_text(message, "content", message.take("content"))


def read_tools(row: Account) -> list[Fields]:
    tools: list[Fields] = []
    if "tools" in row:
        for tool in as_objects(row.take("tools"), row.column("tools")):
            if [folded(key) for key in tool] == ["functiondeclarations"]:  # Gemini's
                tools += map(_as_tool, as_objects(next(iter(tool.values())), "functionDeclarations"))
            else:
                tools.append(tool)
    if "functions" in row:
        tools += map(_as_tool, as_objects(row.take("functions"), row.column("functions")))
    return tools


def take_reasoning(account: Account) -> str:
    """That of a message, or that beside a record's answer."""
    reasoning = ""
    for column, value in account.left("reasoning_content").items():
        if isinstance(value, bool) or value in ("on", "off"):
            continue  # it only says whether the reply has any
        text = as_text(account.rest.pop(column), column)
        if reasoning and text != reasoning:
            raise account.refusal(column, "holds a second reasoning, and a reply has one")
        reasoning = text
    return reasoning


def is_trained_reply(message: Fields) -> bool:
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message["content"].strip()) or "tool_calls" in message or "reasoning_content" in message


def _as_tool(function: Fields) -> Fields:
    return function if "function" in function else {"type": "function", "function": function}


def _message(raw: Account) -> list[Fields]:
    """One message, after those of any tools whose results it holds."""
    keys = list(raw.rest)
    stored_role = as_text(raw.take("role"), "role")
    if not stored_role:
        raise Malformed(f"a message has no role, only {listed(keys)}. Give it a role and a content")
    is_call = folded(stored_role) in _CALLING_ROLES
    role = "assistant" if is_call else ROLES.get(folded(stored_role))
    if role is None:
        raise Malformed(f"the role {stored_role[:40]!r} is unknown. Use system, user, assistant or tool")
    raw.refuse("media", ONLY_TEXT)
    raw.refuse("unusable", "would change what is trained, and treadle cannot use it within a message")
    if len(keys) > 1 and not any(name in raw for name in ("content", "tool_calls", "reasoning_content")):
        raise Malformed(f"a message has no content, only {listed(keys)}. Name its text with --columns content=NAME")

    content = _Content()
    if "content" in raw:
        name = raw.column("content")
        value = raw.take("content")
        if is_call:
            content.calls = _tool_calls(raw, name, value)
        elif role == "tool" and _is_structured_result(value):
            content.text = _as_json(value)
        else:
            content = _content(raw, name, value)
    for name, value in raw.take_all("tool_calls").items():
        content.calls += _tool_calls(raw, name, value)

    message: Fields = {"role": role, "content": content.text}
    if content.calls:
        message["tool_calls"] = content.calls
    if call_id := as_text(raw.take("tool_call_id"), "tool_call_id"):
        message["tool_call_id"] = call_id
    if reasoning := content.reasoning + take_reasoning(raw):
        message["reasoning_content"] = reasoning
    if _is_masked(raw, role):
        message["weight"] = 0
    if content.results and len(message) == 2 and not content.text:
        return content.results
    if raw.rest:
        message = MessageWithFurtherKeys(message)
        message.further = raw.rest
    return [*content.results, message]


def _is_masked(raw: Account, role: str) -> bool:
    """True for a reply that is context only. No other message is ever trained."""
    masked = False
    for column, value in (raw.left("weight") | raw.left("masked")).items():
        trained = as_flag(value)
        if trained is None:
            raise Malformed(f"a message has the {column} {value!r:.40}. Use 0 (not trained) or 1")
        if folded(column) == "masked":
            trained = not trained
        if trained and role != "assistant":
            if folded(column) in ("weight", "masked"):
                continue  # often written on every turn, as a default
            raise raw.refusal(column, f"asks to train a message of the {role}, and only replies are trained")
        del raw.rest[column]
        masked |= not trained
    return masked and role == "assistant"


def _is_structured_result(value: Any) -> bool:
    """A tool's result that is data, not parts of a message."""
    if isinstance(value, dict):
        return True
    if not isinstance(value, list):
        return False
    part_keys = {"type", "text", "functionresponse"}
    return any(isinstance(item, dict) and part_keys.isdisjoint(map(folded, item)) for item in value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _only_text(owner: Account, name: str, value: Any) -> str:
    content = _content(owner, name, value)
    if content.reasoning or content.calls or content.results:
        raise Malformed(f"{name} holds more than text. Make it a string")
    return content.text


def _content(owner: Account, name: str, value: Any) -> _Content:
    if not isinstance(value, list):
        return _Content(as_text(value, name))
    content = _Content()
    for part in value:
        if isinstance(part, dict):
            _add_part(content, owner.within(name, part))
        else:
            content.text += as_text(part, name)
    return content


def _add_part(content: _Content, part: Account) -> None:
    keys = list(part.rest)
    kind = as_text(part.take("type"), "type").strip().lower()
    for column, value in part.left("weight").items():
        if not as_flag(value):
            raise part.refusal(column, "masks a part of a message, and a message is trained whole or not at all")
    part.refuse("media", ONLY_TEXT)
    if "function_call" in part:
        content.calls += _tool_calls(part, part.column("function_call"), part.take("function_call"))
    elif "function_response" in part:
        name = part.column("function_response")
        for result in as_objects(part.take("function_response"), name):
            content.results.append(_tool_result(part.within(name, result)))
    elif kind in _CALL_PARTS and "text" in part:
        content.calls += _tool_calls(part, part.column("text"), part.take("text"))
    elif kind in _CALL_PARTS:
        content.calls.append(_tool_call(part))
    elif kind == "tool_result":
        content.results.append(_tool_result(part))
    elif "text" not in part or kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
        if keys and kind != "text":
            described = kind or listed(keys)
            raise Malformed(f"a content part is {described:.80}, and only text is supported. Remove the record")
        if part.rest:
            raise Malformed(f"a text part has no text, only {listed(keys)}. Give it one")
    elif kind in _REASONING_PARTS or folded(part.column("text")) in _REASONING_PARTS or as_flag(part.take("thought")):
        content.reasoning += as_text(part.take("text"), "reasoning")
    else:
        content.text += as_text(part.take("text"), "content")


def _tool_result(result: Account) -> Fields:
    value = result.take("result")
    text = _as_json(value) if _is_structured_result(value) else _only_text(result, "content", value)
    message = {"role": "tool", "content": text}
    if "id" in result:
        message["tool_call_id"] = as_text(result.take("id"), "id")
    return message


def _tool_calls(owner: Account, name: str, value: Any) -> list[Fields]:
    return [_tool_call(owner.within(name, call)) for call in as_objects(value, name)]


def _tool_call(call: Account) -> Fields:
    function = call
    if isinstance(call.peek("function"), dict):
        function = call.within(call.column("function"), call.take("function"))
    name = function.take("name")
    if not isinstance(name, str):
        raise Malformed('a tool call has no name. Write it as {"function": {"name": ..., "arguments": ...}}')
    if call.peek("type") == "function":
        call.take("type")
    call_id = as_text(call.take("id"), "id") if "id" in call else None
    return _call_record(call_id, name, function.take("arguments"))


def _call_record(call_id: str | None, name: str, arguments: Any) -> Fields:
    call = {"type": "function", "function": {"name": name, "arguments": _arguments(arguments)}}
    return call if call_id is None else {"id": call_id, **call}


def _arguments(value: Any) -> Fields:
    for _ in range(2):  # they may have been encoded twice
        if isinstance(value, str) and value.strip():
            try:
                value = parse_json(value)
            except Malformed as problem:
                raise Malformed(f"in the arguments of a tool call, {problem}") from None
    if not holds_something(value):
        return {}
    if not isinstance(value, dict):
        raise Malformed("the arguments of a tool call are not an object. Write them as {NAME: VALUE}")
    return value
