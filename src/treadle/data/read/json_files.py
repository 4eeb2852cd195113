"""The values in a JSON file of any size, each with its line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from treadle.data.read.decoding import (
    HEAD,
    MAX_RECORD,
    UNDECODABLE,
    Malformed,
    ModelFiles,
    lines,
    open_text,
    read_head,
    too_long,
    undecodable,
)
from treadle.errors import InputError

MAX_NESTING = 100


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Malformed(f"the JSON has the key {repeated!r} twice. Keep one")
    return value


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)
_TOO_DEEP = f"the JSON is nested beyond the limit of {MAX_NESTING} levels. Flatten it"
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_json(source: str, encoding: str | None = None) -> Any:
    """One value, or raises `Malformed`."""
    if UNDECODABLE in source:
        raise Malformed(undecodable(encoding))
    try:
        value = _JSON.decode(source)
    except json.JSONDecodeError as error:
        raise Malformed(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). Mend it") from None
    except RecursionError:
        raise Malformed(_TOO_DEEP) from None
    except ValueError:
        raise Malformed("a number in the JSON has thousands of digits. Put it in quotes") from None
    if source.count("[") + source.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise Malformed(_TOO_DEEP)
    if _SURROGATE.search(source) and re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
        raise Malformed("the JSON holds half of a surrogate pair, which is not a character. Remove the \\ud... escape")
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _parsed(source: str, encoding: str | None) -> Any:
    try:
        return parse_json(source, encoding)
    except Malformed as problem:
        return problem


def json_rows(path: str, encoding: str | None) -> ModelFiles:
    """JSON lines, an array of records, or indented records one after another."""
    head = read_head(path, encoding).lstrip()
    with open_text(path, encoding) as text:
        if re.match(r'\[|\{\s*[\r\n]|[^\r\n]*[,\[{][ \t]*[\r\n]+[ \t"]', head):
            for line, source in _json_values(path, text, head.startswith("[")):
                yield line, _parsed(source, encoding)
        else:
            for line, source in enumerate(lines(path, text), 1):
                if source := source.lstrip("\ufeff").strip():  # files joined by `cat` keep their marks
                    yield line, _parsed(source, encoding)


def _json_values(path: str, text: TextIO, array: bool) -> Iterator[tuple[int, str]]:
    """The text of each value in an array or a sequence, holding little more than one in memory."""
    buffer, at, line = "", 0, 1
    extent = json.JSONDecoder(parse_int=len, strict=False).raw_decode  # lenient: parse_json judges each value

    def read_more() -> bool:
        nonlocal buffer, at
        if len(buffer) - at > MAX_RECORD:
            raise too_long(f"{path}, line {line}")
        block = text.read(max(HEAD, min(len(buffer) - at, MAX_RECORD // 4)))
        block += text.read(1) if block.endswith("\r") else ""
        buffer, at = buffer[at:] + block, 0
        return bool(block)

    def take(stop: int) -> str:
        nonlocal at, line
        taken, at = buffer[at:stop], stop
        line += _count_lines(taken)
        return taken

    def next_character() -> str:
        while True:
            found = _NOT_BLANK.search(buffer, at)
            take(found.start() if found else len(buffer))
            if found or not read_more():
                return buffer[at : at + 1]

    def refusal(cause: str, lines_on: int = 0) -> InputError:
        return InputError(f"{path}, line {line + lines_on}: not valid JSON ({cause}). Mend it, or copy it again.")

    def value() -> str:
        while True:
            try:
                return take(extent(buffer, at)[1])
            except json.JSONDecodeError as error:
                lines_on = _count_lines(buffer[at : error.pos])
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if not (cut_short and read_more()):
                    raise refusal("the file is cut off" if cut_short else error.msg, lines_on) from None
            except RecursionError:
                raise InputError(f"{path}, line {line}: {_TOO_DEEP}.") from None

    if array:
        next_character()
        take(at + 1)
    while next_character() != ("]" if array else ""):
        yield line, value()
        if array and (after := next_character()) != "]":
            if after != ",":
                raise refusal("a comma or ] should follow a record" if after else "the file is cut off")
            take(at + 1)
    take(at + 1)
    if array and next_character():
        raise refusal("there is more after the array's end; a line of JSON lines is an object, not a list")


def _count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
