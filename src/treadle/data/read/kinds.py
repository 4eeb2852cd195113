"""From a file's row to a record of one kind, whatever the row calls its fields."""

import functools
import math
import numbers
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from treadle.data.read.decoding import MAX_RECORD, Malformed
from treadle.data.read.json_files import parse_json
from treadle.errors import SettingsError, suggestion

Kind = Literal["text", "ids", "chat", "pairs", "labelled", "contexts"]
Fields = dict[str, Any]

NAMES = {
    "text": ("text", "sentence", "sentence1", "premise"),
    "text_pair": ("text_pair", "sentence2", "hypothesis"),
    "label": ("label", "category"),
    "input_ids": ("input_ids",),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "media": ("image", "images", "audio", "video"),
    "prompt": ("prompt", "question", "instruction"),
    "input": ("input",),
    "answer": ("answer", "completion", "response", "output"),
    "context": ("context",),
    "fields": ("fields",),
    "target": ("target", "answers"),
    "keep": ("keep",),
    "id": ("id",),
    "split": ("split",),
    "group": ("title",),
}
"""Each field, and the names under which it is found, in order of preference."""

NEEDS: dict[Kind, tuple[tuple[str, ...], ...]] = {
    "chat": (("messages",),),
    "pairs": (("prompt", "answer"),),
    "contexts": (("context", "fields"), ("context", "prompt", "target"), ("context", "prompt", "answer")),
    "ids": (("input_ids",),),
    "labelled": (("text", "label"),),
    "text": (("text",),),
}
"""The sets of fields that make a record of each kind, in the order in which kinds are detected."""

ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}


class NothingToLearn(Exception):
    """A sound record that is left out. The message says what it lacks."""


class Columns:
    """Which of a file's columns is which field: the user's word first, then the usual names, in any letter case."""

    def __init__(self, mappings: Sequence[str]) -> None:
        self.given: dict[str, str] = {}
        for mapping in mappings:
            field, _, name = map(str.strip, mapping.partition("="))
            if not name:
                raise SettingsError(f"--columns {mapping}: expected FIELD=NAME, such as prompt=src.")
            if field not in NAMES:
                raise SettingsError(f"--columns {mapping}: there is no field {field!r}. {suggestion(field, NAMES)}")
            self.given[field] = name
        self.find = functools.lru_cache(256)(self._find)

    def reach_into(self, row: Fields) -> Fields:
        """With OUTER.INNER as a further name for a field within a field."""
        if not any("." in name for name in self.given.values()):
            return row
        nested = {}
        for name, inner in row.items():
            if isinstance(inner, dict):
                nested.update({f"{name}.{key}": value for key, value in inner.items()})
        return nested | row

    def _find(self, columns: tuple[str, ...]) -> dict[str, str]:
        """For each field that these columns hold, the column's name as the file spells it."""
        folded = [name.strip().casefold() for name in columns]
        column_of = {}
        for field in NAMES:
            present = [name for name in self._candidates(field) if name in folded]
            if not present:
                continue
            name = present[0]
            if folded.count(name) > 1 and field not in ("id", "group"):
                raise Malformed(f"two fields are named {name!r}. Rename one")
            column_of[field] = columns[folded.index(name)]
        return column_of

    def _candidates(self, field: str) -> list[str]:
        if field in self.given:
            return [self.given[field].casefold()]
        taken = {name.casefold() for name in self.given.values()}
        return [name for name in NAMES[field] if name not in taken]


def rows_within(row: Any) -> Iterator[Any]:
    """The row itself, or the rows that it wraps: {"data": [...]}, and the paragraphs of SQuAD's layout."""
    rows = [row]
    if isinstance(row, dict) and row.keys() <= {"data", "version"} and isinstance(row.get("data"), list):
        rows = row["data"]
    for inner in rows:
        if isinstance(inner, dict) and isinstance(inner.get("paragraphs"), list):
            yield from _squad_paragraphs(inner)
        else:
            yield inner


def _squad_paragraphs(article: Fields) -> Iterator[Any]:
    for paragraph in article["paragraphs"]:
        if isinstance(paragraph, dict):
            yield {"title": article.get("title"), "fields": paragraph.get("qas"), **paragraph}
        else:
            yield paragraph  # to be refused like any other row that is no object


def as_text(value: Any, name: str) -> str:
    """Missing is empty, and a number is its text."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise Malformed(f"the {name} is not UTF-8 text. Save it as text") from None
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise Malformed(f"the {name} is longer than the limit of {MAX_RECORD:,} characters. Split it")
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Number):
        return str(value)
    raise Malformed(f"the {name} is a {type(value).__name__}, not text. Make it a string")


def _required_text(row: Fields, name: str) -> str:
    text = as_text(row.get(name), name)
    if not text or text.isspace():
        raise NothingToLearn(f"an empty {name}")
    return text


def _objects(value: Any, name: str) -> list[Fields]:
    """A list of objects, which a table holds as JSON in a cell."""
    if isinstance(value, str):
        value = parse_json(value) if value.strip() else None
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise Malformed(f"{name} is not a list of objects. Write it as [{{...}}, {{...}}]")
    return value


def _text(row: Fields) -> Fields:
    return {"text": _required_text(row, "text")}


def _ids(row: Fields) -> Fields:
    ids = row["input_ids"]
    if isinstance(ids, str):
        ids = parse_json(ids)
    if ids is None or ids == []:
        raise NothingToLearn("empty input_ids")
    if not isinstance(ids, list) or set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= 1 << 31:
        raise Malformed("input_ids is not a list of whole numbers from 0 to 2**31 - 1. Mend it")
    return {"input_ids": ids}


def _labelled(row: Fields) -> Fields:
    fields = _text(row)
    if pair := as_text(row.get("text_pair"), "text_pair"):
        fields["text_pair"] = pair
    if "label" in row:
        label = row["label"]
        if isinstance(label, float) and label.is_integer():  # one missing value turns a data frame's 1 into 1.0
            label = int(label)
        label = _required_text({"label": label}, "label").strip()
        fields["label"] = unicodedata.normalize("NFC", label)  # two spellings of one accent must not be two classes
    return fields


def _pairs(row: Fields) -> Fields:
    """A pair, or a chat where a pair cannot hold all of it: a system prompt, or messages on either side."""
    if isinstance(row["prompt"], list):
        return _chat(row | {"messages": _prompt_and_answer_messages(row)})
    _refuse_media(row, ["media"])
    parts = []
    instruction = as_text(row.get("prompt"), "prompt")
    if instruction:
        parts.append(instruction)
    for name in ("input", "context"):
        text = as_text(row.get(name), name)
        if text.strip():
            parts.append(text)
    prompt = "\n\n".join(parts)
    answer = _required_text(row, "answer")
    if as_text(row.get("system"), "system").strip():
        reply = {"role": "assistant", "content": answer}
        return _chat(row | {"messages": [{"role": "user", "content": prompt}, reply]})
    return {"prompt": prompt, "answer": answer}


def _prompt_and_answer_messages(row: Fields) -> list[Fields]:
    messages = [_message(message) for message in _objects(row["prompt"], "prompt")]
    for message in messages:
        if message["role"] == "assistant":
            message["weight"] = 0  # only the answer is trained on
    if isinstance(row["answer"], list):
        return messages + row["answer"]
    return [*messages, {"role": "assistant", "content": row["answer"]}]


def _refuse_media(row: Fields, names: Sequence[str]) -> None:
    if any(row.get(name) for name in names):
        raise Malformed("the record holds an image, audio or video, and only text is supported. Remove it")


def _chat(row: Fields) -> Fields:
    _refuse_media(row, ["media"])
    messages = [_message(message) for message in _objects(row["messages"], "messages")]
    system = _content(row.get("system"))
    if system.strip():
        first = {"role": "system", "content": system}
        if messages[:1] != [first]:
            messages.insert(0, first)
    if not any(map(_is_trained_reply, messages)):
        raise NothingToLearn("no assistant reply")
    fields: Fields = {"messages": messages}
    if tools := _objects(row.get("tools"), "tools"):
        fields["tools"] = tools
    return fields


def _is_trained_reply(message: Fields) -> bool:
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message["content"].strip()) or "tool_calls" in message or "reasoning_content" in message


def _message(raw: Fields) -> Fields:
    given = {key.strip().casefold(): value for key, value in raw.items() if value is not None}
    name = as_text(given.get("role", given.get("from")), "role")
    if not name:
        raise Malformed(f"a message has no role, only {_listed(raw)}. Give it a role and a content")
    role = ROLES.get(name.strip().casefold())
    if role is None:
        raise Malformed(f"the role {name[:40]!r} is unknown. Use system, user, assistant or tool")
    content_keys = given.keys() & {"content", "value", "tool_calls", "function_call", "reasoning_content"}
    if not content_keys and len(given) > 1:
        raise Malformed(f"a message has no content, only {_listed(given)}. Name its text content")
    _refuse_media(given, NAMES["media"])
    message: Fields = {"role": role, "content": _content(given.get("content", given.get("value")))}
    raw_calls = given.get("tool_calls")
    if given.get("function_call"):  # OpenAI's older form
        raw_calls = [given["function_call"]]
    calls = [_tool_call(call) for call in _objects(raw_calls, "tool_calls")]
    if calls:
        message["tool_calls"] = calls
    for key in ("tool_call_id", "reasoning_content"):
        if text := as_text(given.get(key), key):
            message[key] = text
    if given.get("weight", 1) not in (0, 1):
        raise Malformed(f"a message has the weight {given['weight']!r:.40}. Use 0 (not trained) or 1")
    if given.get("weight") == 0:
        message["weight"] = 0
    return message


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return as_text(value, "content")
    parts = [part if isinstance(part, dict) else {"text": part} for part in value]
    for part in parts:
        if part.get("type") not in ("text", "input_text", "output_text", None) or "text" not in part:
            kind = part.get("type") or _listed(part)
            raise Malformed(f"a content part is {kind!s:.40}, and only text is supported. Remove the record")
    return "".join(as_text(part["text"], "content") for part in parts)


def _tool_call(call: Fields) -> Fields:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed('a tool call has no name. Write it as {"function": {"name": ..., "arguments": ...}}')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments)
        except Malformed as problem:
            raise Malformed(f"in the arguments of a tool call, {problem}") from None
    if not isinstance(arguments, dict):
        raise Malformed("the arguments of a tool call are not an object. Write them as {NAME: VALUE}")
    normalised: Fields = {}
    if call.get("id") is not None:
        normalised["id"] = as_text(call["id"], "id")
    normalised["type"] = "function"
    normalised["function"] = {"name": function["name"], "arguments": arguments}
    return normalised


def _contexts(row: Fields) -> Fields:
    raw_fields = _objects(row["fields"], "fields") if "fields" in row else [row]
    fields = [_context_field(raw) for raw in raw_fields]
    if not any(field["target"] for field in fields):
        raise NothingToLearn("no target")
    return {"context": as_text(row["context"], "context"), "fields": fields}


def _context_field(raw: Fields) -> Fields:
    field = {key.strip().casefold(): value for key, value in raw.items()}
    prompts = [field[key] for key in ("prompt", "question") if key in field]
    targets = [field[key] for key in ("target", "answers", "answer") if key in field]
    if not prompts or not targets:
        raise Malformed(f"a field has only {_listed(field)}. Give it a prompt and a target")
    return {
        "prompt": as_text(prompts[0], "prompt"),
        "target": _first_answer(targets[0]),
        "keep": _keep(field.get("keep")),
    }


def _first_answer(value: Any) -> str:
    """Text, SQuAD's [{"text": ...}], or the Hub's {"text": [...]}."""
    if isinstance(value, list):
        return _first_answer(value[0]) if value else ""
    if isinstance(value, dict) and "text" in value:
        return _first_answer(value["text"])
    return as_text(value, "target")


def _keep(value: Any) -> bool:
    word = as_text(value, "keep").strip().lower()
    if word not in ("", "true", "1", "false", "0"):
        raise Malformed(f"keep is {word[:40]!r}. Make it true or false")
    return word not in ("false", "0")


def _listed(names: Any) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "nothing"


def expected(kinds: Sequence[Kind]) -> str:
    return ", or ".join(" and ".join(NEEDS[kind][0]) for kind in kinds)


def unrecognised(names: Sequence[str], fields: Fields, columns: Columns, kinds: Sequence[Kind]) -> Malformed:
    """What to say of a row with these column names, in which too few fields were found."""
    for field, name in columns.given.items():
        if field not in fields:
            return Malformed(f"--columns {field}={name} names none of the fields {_listed(names)}. Choose among them")

    def closeness(needs: tuple[str, ...]) -> tuple[int, bool]:
        return len(fields.keys() & needs), len(needs) == len(names)

    nearest = max((NEEDS[kind][0] for kind in kinds), key=closeness)
    example = " ".join(f"{field}=NAME" for field in nearest if field not in fields)
    return Malformed(
        f"the fields are {_listed(names)}, and a record needs {expected(kinds)}. "
        f"Say which is which with --columns {example}"
    )


NORMALISE: dict[Kind, Callable[[Fields], Fields]] = {
    "text": _text,
    "ids": _ids,
    "chat": _chat,
    "pairs": _pairs,
    "labelled": _labelled,
    "contexts": _contexts,
}
