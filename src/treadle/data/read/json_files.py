"""The values in a JSON file of any size, each with its line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from treadle.data.read.decoding import (
    HEAD,
    MAX_RECORD,
    Malformed,
    NumberedRows,
    is_undecodable,
    lines,
    open_text,
    read_head,
    too_long,
    undecodable,
)
from treadle.errors import InputError

MAX_NESTING = 100


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Malformed(f"the JSON has the key {repeated!r} twice. Keep one")
    return value


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)
_LENIENT_JSON = json.JSONDecoder(parse_int=len, strict=False)
"""Only finds where a value ends. `parse_json` then judges the value, so that a bad one can be skipped."""
_SPANS_LINES = re.compile(r'\[|\{\s*[\r\n]|[^\r\n]*[,\[{][ \t]*[\r\n]+[ \t"]')
"""The start of an array, or of an object that goes on after its first line."""
_TOO_DEEP = f"the JSON is nested beyond the limit of {MAX_NESTING} levels. Flatten it"
_NOT_BLANK = re.compile(r"\S")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_json(source: str, encoding: str | None = None) -> Any:
    """One value, or raises `Malformed`."""
    if is_undecodable(source):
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
    depth = 0
    level = [value]
    while True:
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return depth
        depth += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container


def _value_or_problem(source: str, encoding: str | None) -> Any:
    try:
        return parse_json(source, encoding)
    except Malformed as problem:
        return problem


def json_rows(path: str, encoding: str | None) -> NumberedRows:
    """JSON lines, an array of records, or indented records one after another."""
    head = read_head(path, encoding).lstrip()
    with open_text(path, encoding) as text:
        if _SPANS_LINES.match(head):
            scanner = _Scanner(path, text)
            sources = scanner.array_items() if head.startswith("[") else scanner.values()
            for line, source in sources:
                yield line, _value_or_problem(source, encoding)
        else:
            for line, source in enumerate(lines(path, text), 1):
                source = source.strip()
                if source:
                    yield line, _value_or_problem(source, encoding)


class _Scanner:
    """Cuts a file into the text of its JSON values, each with its line, holding little more than one in memory."""

    def __init__(self, path: str, text: TextIO) -> None:
        self.path = path
        self.text = text
        self.buffer = ""
        self.position = 0  # in the buffer
        self.line = 1  # of that position

    def values(self) -> Iterator[tuple[int, str]]:
        """Of values that follow one another."""
        while self._peek():
            yield self._take_value()

    def array_items(self) -> Iterator[tuple[int, str]]:
        self._skip_character()  # [
        while self._peek() != "]":
            yield self._take_value()
            following = self._peek()
            if following == ",":
                self._skip_character()
            elif not following:
                raise self._refusal("the file is cut off", self.line)
            elif following != "]":
                raise self._refusal("a comma or ] should follow a record", self.line)
        self._skip_character()  # ]
        if self._peek():
            cause = "there is more after the array's end; a line of JSON lines is an object, not a list"
            raise self._refusal(cause, self.line)

    def _peek(self) -> str:
        """Move to the next character that is not blank, and return it. Empty at the end of the file."""
        while True:
            match = _NOT_BLANK.search(self.buffer, self.position)
            if match:
                self._take_until(match.start())
                return match[0]
            self._take_until(len(self.buffer))
            if not self._read_more():
                return ""

    def _skip_character(self) -> None:
        self._peek()
        self._take_until(self.position + 1)

    def _take_value(self) -> tuple[int, str]:
        line = self.line
        while True:
            try:
                _, end = _LENIENT_JSON.raw_decode(self.buffer, self.position)
                return line, self._take_until(end)
            except json.JSONDecodeError as error:
                error_line = line + _count_lines(self.buffer[self.position : error.pos])
                # Near the buffer's end, an error may only mean that a number or an escape goes on in the next block.
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if not cut_short:
                    raise self._refusal(error.msg, error_line) from None
                if not self._read_more():
                    raise self._refusal("the file is cut off", error_line) from None
            except RecursionError:
                raise InputError(f"{self.path}, line {line}: {_TOO_DEEP}.") from None

    def _take_until(self, stop: int) -> str:
        taken = self.buffer[self.position : stop]
        self.position = stop
        self.line += _count_lines(taken)
        return taken

    def _read_more(self) -> bool:
        """False at the end of the file."""
        rest = self.buffer[self.position :]
        if len(rest) > MAX_RECORD:
            raise too_long(f"{self.path}, line {self.line}")
        # A value is parsed again after each read, so the buffer doubles.
        block = self.text.read(max(HEAD, min(len(rest), MAX_RECORD // 4)))
        if block.endswith("\r"):  # keep CRLF together, to count it as one line end
            block += self.text.read(1)
        self.buffer = rest + block
        self.position = 0
        return bool(block)

    def _refusal(self, cause: str, line: int) -> InputError:
        return InputError(f"{self.path}, line {line}: not valid JSON ({cause}). Mend it, or copy it again.")


def _count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
