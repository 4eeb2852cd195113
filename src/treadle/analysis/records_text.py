"""Records and their tokens, for the terminal."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.data.read.records import Record

SHOWN_CHARACTERS = 600
SHOWN_TOKENS = 600
"""Of a document. A dialogue is shown whole."""


def record_text(record: Record) -> str:
    lines = [record.place]
    for name, value in _labelled_values(record.fields):
        text = value
        if not isinstance(value, str):
            text = json.dumps(value, ensure_ascii=False, default=str)
        if len(text) > SHOWN_CHARACTERS:
            text = text[:SHOWN_CHARACTERS] + " ..."
        lines.append(f"  {name}: " + text.replace("\n", "\n    "))
    return _escaped("\n".join(lines)) + "\n"


def tokens_text(record: Record, tokens: Sequence[tuple[str, bool]], colour: bool) -> str:
    """`tokens` are each a text and whether it is trained. Those that are stand in green, or else in [[ ]]."""
    start, stop = ("\033[1;32m", "\033[0m") if colour else ("[[", "]]")
    shown = tokens[:SHOWN_TOKENS] if record.kind in ("text", "ids") else tokens
    text = ""
    for trained, neighbours in itertools.groupby(shown, key=lambda token: token[1]):
        span = _escaped("".join(piece for piece, _ in neighbours))
        text += f"{start}{span}{stop}" if trained else span
    if len(shown) < len(tokens):
        text += " ..."

    length = f"{len(tokens):,} tokens"
    if record.continues:
        length += " so far"
    targets = sum(1 for _, trained in tokens if trained)
    return f"{_escaped(record.place)}: {length}, {targets:,} trained\n{text}\n"


def _labelled_values(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Nested parts are flattened, and a message's content goes under its role."""
    for key, value in fields.items():
        if key in ("messages", "fields"):
            for inner in value:
                yield from _labelled_values(inner)
        elif key == "content":
            yield fields["role"], value
        elif key != "role":
            yield key, value


def _escaped(text: str) -> str:
    """Control characters are spelled out, so that data cannot steer the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
