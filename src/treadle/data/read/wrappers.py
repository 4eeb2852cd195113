"""JSON values that hold records and are none themselves: {"data": [...]}, a list for each split, SQuAD's articles."""

from collections.abc import Iterator
from typing import Any

from treadle.data.read.decoding import NumberedRows
from treadle.data.read.split_names import ROLE_OF_WORD
from treadle.data.read.tally import Tally
from treadle.data.read.values import Fields, holds_something

_WRAPPER_KEYS = {"data", "paragraphs", *ROLE_OF_WORD}


def rows_within(rows: NumberedRows, tally: Tally) -> NumberedRows:
    """Each row itself, or the rows that it wraps."""
    for line, row in rows:
        if not isinstance(row, dict) or _WRAPPER_KEYS.isdisjoint(row):
            yield line, row
            continue
        for inner in _unwrapped(row, tally):
            if isinstance(inner, dict) and isinstance(inner.get("paragraphs"), list) and "text" not in inner:
                for paragraph in inner["paragraphs"]:
                    yield line, _squad_row(inner, paragraph)
            else:
                yield line, inner


def _unwrapped(row: Fields, tally: Tally) -> Iterator[Any]:
    if row.keys() <= {"data", "version"} and isinstance(row.get("data"), list):
        if holds_something(row.get("version")):
            tally.leave_unused(["version"])
        yield from row["data"]
    elif all(name in ROLE_OF_WORD and isinstance(records, list) for name, records in row.items()):
        for split, records in row.items():
            for record in records:
                yield {"split": split, **record} if isinstance(record, dict) else record
    else:
        yield row


def _squad_row(article: Fields, paragraph: Any) -> Any:
    if not isinstance(paragraph, dict):
        return paragraph  # to be refused like any other row that is no object
    row = {name: value for name, value in article.items() if name != "paragraphs"} | paragraph
    if "fields" not in row:
        row["fields"] = row.pop("qas", None)
    return row
