"""Going through the rows of a user's files, so that each row has a result or a reason, in its place."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle.data.read.records import ReadOptions, Record, Row, read_rows
from treadle.data.read.sources import Source
from treadle.errors import InputError
from treadle.inference.progress import Failures

SCORED_AT_ONCE = 256
CHARACTERS_AT_ONCE = 2**20
MOST_HELD_BACK = 1000

Scored = tuple[dict[str, Any], dict[str, Any]]
"""A row's own fields, and its results."""


def with_lists(results: dict[str, Any]) -> dict[str, Any]:
    """With each `array` as a list, which JSON and users expect."""
    return {name: value.tolist() if isinstance(value, array) else value for name, value in results.items()}


def every_row(sources: Sequence[Source], options: ReadOptions) -> Iterator[Row]:
    """Data without a single record is refused, and usually before anything has been written for it."""
    rows = (row for source in sources for row in read_rows(source.files, options.for_source(source)))
    leading = []
    first_failure = ""
    for row in rows:
        leading.append(row)
        if row.record is not None:
            yield from leading
            yield from rows
            return
        first_failure = first_failure or f"{row.place}: {row.reason}"
        if len(leading) == MOST_HELD_BACK:
            yield from leading
            leading = []
    raise InputError(f"No record can be used. {first_failure}.")


def scored_rows(
    rows: Iterator[Row], score: Callable[[list[Record]], Iterator[dict[str, Any]]], names: Sequence[str]
) -> Iterator[Scored]:
    """`score` gives each of some records the results in `names`, or else an `error`."""
    failures = Failures()
    for chunk in _chunks(rows):
        results = score([row.record for row in chunk if row.record is not None])
        for row in chunk:
            result = {"error": row.reason} if row.record is None else next(results)
            failures.note(row.place, result.get("error"))
            yield row.raw, dict.fromkeys(names) | result
    if failures.count == failures.records:
        raise InputError(f"No record could be scored. The first: {failures.first}")
    failures.report("could not be scored, and have the reason as `error`")


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    chunk = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += len(str(row.raw))
        if len(chunk) == SCORED_AT_ONCE or characters > CHARACTERS_AT_ONCE:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk
