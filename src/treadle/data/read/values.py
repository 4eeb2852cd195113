"""A field's value as text, a flag or a list of objects, however the file stored it."""

import datetime
import math
import numbers
from collections.abc import Iterable
from typing import Any

from treadle.data.read.decoding import MAX_RECORD, Malformed
from treadle.data.read.json_files import parse_json

Fields = dict[str, Any]

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class NothingToLearn(Exception):
    """A sound record that is left out. The message says what it has or lacks, to follow "a record with"."""


class ClassName(str):
    """A value of a Hugging Face ClassLabel column: its name, and the number that the file holds."""

    number: int

    def __new__(cls, name: str, number: int = 0) -> "ClassName":
        named = super().__new__(cls, name)
        named.number = number
        return named


NO_CLASS = ClassName("", -1)
"""As in the test sets of GLUE."""


def holds_something(value: Any) -> bool:
    """0 and false are something. Null, NaN, blank text and an empty list are not, nor is that list in a cell."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}")
    if isinstance(value, list | dict | bytes):
        return len(value) > 0
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, name: str) -> str:
    """Missing is empty, and a number is its text."""
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise Malformed(f"the {name} is longer than the limit of {MAX_RECORD:,} characters. Split it")
        return value
    if isinstance(value, bytes):
        try:
            return as_text(value.decode(), name)
        except UnicodeDecodeError:
            raise Malformed(f"the {name} is not UTF-8 text. Save it as text") from None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Number | datetime.date | datetime.time):
        return str(value)
    raise Malformed(f"the {name} is a {type(value).__name__}, not text. Make it a string")


def required_text(value: Any, name: str) -> str:
    text = as_text(value, name)
    if not text or text.isspace():
        raise NothingToLearn(f"an empty {name}")
    return text


def as_flag(value: Any) -> bool | None:
    """True, false, 1, 0, or these as text. None for anything else."""
    if isinstance(value, list | dict):
        return None
    return _FLAGS.get(str(value).strip().lower())


def from_cell(value: Any) -> Any:
    """A list or an object, which a table holds as JSON in a cell."""
    if isinstance(value, str):
        return parse_json(value) if value.strip() else None
    return value if holds_something(value) else None


def as_objects(value: Any, name: str) -> list[Fields]:
    """A list of objects. Each may be JSON text, and Hugging Face may have turned them into an object of lists."""
    try:
        value = from_cell(value)
        if isinstance(value, dict):
            value = _transposed(value)
        if isinstance(value, list):
            value = [parse_json(item) if isinstance(item, str) else item for item in value]
    except Malformed as problem:
        raise Malformed(f"{name} is not a list of objects: {problem}") from None
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise Malformed(f"{name} is not a list of objects. Write it as [{{...}}, {{...}}]")
    return value


def _transposed(value: Fields) -> list[Fields]:
    """Any other object is a list of one."""
    columns = list(value.values())
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns) and len(columns) > 1:
        return [dict(zip(value, items, strict=True)) for items in zip(*columns, strict=True)]
    return [value]


def listed(names: Iterable[str], most: int = 20) -> str:
    names = list(names)
    text = ", ".join(repr(name[:80]) for name in names[:most]) or "nothing"
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text
