"""The rows of a Parquet or Arrow file. They count from 1, in place of lines."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from treadle.data.read.decoding import NumberedRows, check_growth
from treadle.data.read.sources import open_binary, total_bytes
from treadle.data.read.values import NO_CLASS, ClassName
from treadle.errors import InputError

BATCH_ROWS = 64
UNREAD = object()
"""Stands for the value of a column that holds something, and that no parser would take."""

Wanted = Callable[[Sequence[str]], list[str]]
"""Those of a file's columns whose values are needed. Others, such as embeddings, may be far larger."""


def parquet_rows(path: str, wanted: Wanted) -> NumberedRows:
    from pyarrow import parquet

    size = total_bytes([path])
    with _opened(path, "Parquet") as file, parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
        groups = [table.metadata.row_group(n) for n in range(table.num_row_groups)]
        claimed = sum(max(group.total_byte_size, group.num_rows) for group in groups)
        check_growth(path, claimed, size)
        # A value that is stored once may stand in every row, so the claim is not all: `_rows` counts what comes out.
        batch_rows = BATCH_ROWS if claimed < 20 * size else 1
        columns = wanted(table.schema_arrow.names)
        unread = [name for name in table.schema_arrow.names if name not in columns and _holds_values(groups, name)]
        batches = table.iter_batches(batch_rows, columns=columns, use_threads=False)
        yield from _rows(path, size, table.schema_arrow, ((batch, unread) for batch in batches))


def _holds_values(groups: list[Any], name: str) -> bool:
    """False only if the file's statistics say that the column is null throughout."""
    for group in groups:
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema == name or chunk.path_in_schema.startswith(f"{name}."):
                if chunk.statistics is None or chunk.statistics.null_count < chunk.num_values:
                    return True
    return False


def arrow_rows(path: str, wanted: Wanted) -> NumberedRows:
    """A stream, as Hugging Face's datasets write it, or a file with a footer, which is also called Feather."""
    from pyarrow import ipc

    with _opened(path, "Arrow") as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = ipc.open_stream(file)
            batches = reader
        columns = wanted(reader.schema.names)
        yield from _rows(path, total_bytes([path]), reader.schema, _slices(batches, columns))


def _slices(batches: Iterator[Any], columns: list[str]) -> Iterator[tuple[Any, list[str]]]:
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts the offsets in a file unless it is asked to check them
        named = zip(batch.schema.names, batch.columns, strict=True)
        unread = [name for name, values in named if name not in columns and values.null_count < len(values)]
        chosen = batch.select(columns)
        for start in range(0, len(chosen), BATCH_ROWS):
            yield chosen.slice(start, BATCH_ROWS), unread


@contextmanager
def _opened(path: str, format_name: str) -> Iterator[BinaryIO]:
    import pyarrow

    try:
        with open_binary(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{path}: not a whole {format_name} file ({cause}). Copy or download it again, and do not compress it."
        ) from error


def _rows(path: str, size: int, schema: Any, batches: Iterator[tuple[Any, list[str]]]) -> NumberedRows:
    """Each batch comes with the names of the columns that were not read."""
    classes = _class_names(schema)
    nested = {field.name for field in schema if field.type.num_fields}
    line = 1
    expanded = 0
    for batch, unread in batches:
        expanded += batch.nbytes
        check_growth(path, expanded, size)
        placeholders = dict.fromkeys(unread, UNREAD)
        for row in batch.to_pylist():
            for name in nested.intersection(row):
                row[name] = _without_nulls(row[name])
            for name in classes.keys() & row.keys():
                row[name] = _named(row[name], classes[name])
            row.update(placeholders)
            yield line, row
            line += 1


def _class_names(schema: Any) -> dict[str, list[ClassName]]:
    """By column, the names of a ClassLabel's numbers, which Hugging Face keeps in the file's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        stored = {
            column: feature["names"]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
        return {column: [ClassName(name, n) for n, name in enumerate(names)] for column, names in stored.items()}
    except (TypeError, KeyError, ValueError, AttributeError):  # another program wrote the file
        return {}


def _named(number: Any, names: list[ClassName]) -> Any:
    if number == -1:
        return NO_CLASS
    if type(number) is int and 0 <= number < len(names):
        return names[number]
    return number


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
