"""Tool schemas from a file, and the tool calls in a model's reply."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import InputError
from treadle.inference.prompts import Tools
from treadle.storage.files import read_text

_JSON = json.JSONDecoder()
_MARKERS = re.compile(r"</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>")
_OPENING = re.compile(r"(?P<named>\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\])?(?=\{\s*[\"}])")
"""Where a JSON object may begin. Mistral's models write the function's name before it."""
_XML_CALL = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        return f"[tool call] {self.name}({json.dumps(self.arguments, ensure_ascii=False)})"

    def as_stored(self) -> dict[str, Any]:
        """As an entry of a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def read_tools(path: str) -> Tools:
    """A list of schemas, an object with such a list as `tools`, or one schema after another."""
    text = read_text(Path(path).expanduser()).strip()
    tools: list[Any] = []
    position = 0
    while position < len(text):
        try:
            value, position = _JSON.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--tools {path} is not JSON: {error}. Mend it.") from error
        position = len(text) - len(text[position:].lstrip())
        if isinstance(value, dict):
            value = value.get("tools", value)
        tools += value if isinstance(value, list) else [value]
    if not tools or not all(isinstance(tool, dict) and _function(tool).get("name") for tool in tools):
        raise InputError(
            f'--tools {path} must list schemas, each with a name: [{{"type": "function", "function": {{"name": ..., '
            '"description": ..., "parameters": ...}}]. Mend it.'
        )
    return tools


def _function(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = tool.get("function")
    return inner if isinstance(inner, dict) else tool


def split_calls(reply: str, tools: Tools) -> tuple[str, list[Call]]:
    """The reply without its calls, and the calls. Whatever is not a well-formed call stays in the text."""
    thinking, end_of_thinking, text = reply.rpartition("</think>")
    functions = {_function(tool).get("name"): _function(tool) for tool in tools}
    found = list(_xml_calls(text, functions)) or list(_json_calls(text, functions))
    if not found:
        return reply, []
    for start, stop, _ in reversed(found):
        text = text[:start] + text[stop:]
    text = re.sub(r"\[TOOL_CALLS\]\s*\[[\s,]*\]", "", text)  # what is left of a list of calls
    rest = thinking + end_of_thinking + _MARKERS.sub("", text)
    return rest.strip(), [call for _, _, call in found]


def _json_calls(text: str, functions: Mapping[Any, Any]) -> Iterator[tuple[int, int, Call]]:
    """Each with its span. Without a marker, as Llama writes them, only the name of a known tool makes a call."""
    is_marked = bool(_MARKERS.search(text))
    stop = 0
    for opening in _OPENING.finditer(text):
        if opening.start() < stop:
            continue
        try:
            value, stop = _JSON.raw_decode(text, opening.end())
            name = opening["name"] or value.get("name")
            arguments = value if opening["named"] else value.get("arguments", value.get("parameters"))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            continue
        if isinstance(name, str) and isinstance(arguments, dict) and (is_marked or name in functions):
            yield opening.start(), stop, Call(name, arguments)


def _xml_calls(text: str, functions: Mapping[Any, Any]) -> Iterator[tuple[int, int, Call]]:
    """As Qwen3.5 writes them. Only the schema tells the text 7 from the number."""
    for call in _XML_CALL.finditer(text):
        schemas = (functions.get(call[1], {}).get("parameters") or {}).get("properties", {})
        arguments = {}
        for name, value in _XML_ARGUMENT.findall(call[2]):
            is_text = schemas.get(name, {}).get("type") == "string"
            arguments[name] = value if is_text else _json_or_text(value)
        yield call.start(), call.end(), Call(call[1], arguments)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
