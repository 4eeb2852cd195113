"""Data that a Python program holds. It is written to the cache under its content, and then read like any file."""

import datetime
import decimal
import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.storage.cache import cached
from treadle.storage.fingerprints import digest

BATCH_ROWS = 1024


def as_patterns(data: Any, name: str) -> Any:
    """The value of `data` or `eval_data`, with a path in place of each table or list of records."""
    if _is_in_memory(data):
        return (_stored(data, name),)
    if isinstance(data, list | tuple):
        return tuple(_stored(item, name) if _is_in_memory(item) else item for item in data)
    return data


def _is_a(value: Any, package: str, class_name: str) -> bool:
    """Without importing the package: whoever made such a value already has."""
    return isinstance(value, getattr(sys.modules.get(package), class_name, ()))


def _is_in_memory(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(isinstance(item, Mapping) and not _is_in_memory(item) for item in data)
    if _is_a(data, "datasets", "IterableDataset"):
        raise InputError(
            "A streaming dataset can be read only once. Give list(dataset.take(N)), or its name on the Hub."
        )
    is_dataset = _is_a(data, "datasets", "Dataset") or _is_a(data, "datasets", "DatasetDict")
    return is_dataset or _is_a(data, "pandas", "DataFrame") or hasattr(data, "__arrow_c_stream__")


def _stored(data: Any, name: str) -> str:
    """The path of a file, or for a DatasetDict of a folder with its splits."""
    with tempfile.TemporaryDirectory() as scratch:
        if _is_a(data, "datasets", "DatasetDict"):
            written = Path(scratch) / name
            for split, part in data.items():
                (written / str(split)).mkdir(parents=True)
                _write(part, written / str(split) / name, name)
            (written / "dataset_dict.json").write_text(json.dumps({"splits": list(map(str, data))}))
        else:
            written = _write(data, Path(scratch) / name, name)
        contents = {}
        for path in filter(Path.is_file, Path(scratch).rglob("*")):
            with path.open("rb") as file:
                contents[path.relative_to(scratch).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
        folder = cached("records", digest(contents), lambda into: shutil.move(written, into / written.name))
    return str(folder / written.name)


def _write(data: Any, stem: Path, name: str) -> Path:
    if _is_a(data, "pandas", "DataFrame"):  # not through Arrow, which refuses a column of mixed types
        if any(level is not None for level in data.index.names):
            data = data.reset_index(allow_duplicates=True)
        if data.columns.has_duplicates:
            raise InputError(f"{name}: two columns of the table have one name. Rename one.")
        rows = (dict(zip(data.columns, row, strict=True)) for row in data.itertuples(index=False, name=None))
        return _write_records(rows, stem, name)
    if _is_a(data, "datasets", "Dataset"):
        if data.format["type"] == "custom":  # only its rows have the transform applied
            return _write_records(data, stem, name)
        table = data.with_format("arrow")
        return _write_arrow(data.features.arrow_schema, len(data), lambda rows: table[rows], stem)
    if isinstance(data, list | tuple):
        return _write_records(data, stem, name)
    import pyarrow

    whole = pyarrow.table(data)
    return _write_arrow(whole.schema, len(whole), lambda rows: whole[rows], stem)


def _write_arrow(schema: Any, length: int, rows_of: Callable[[slice], Any], stem: Path) -> Path:
    from pyarrow import ipc

    path = stem.with_suffix(".arrow")
    with ipc.new_stream(str(path), schema) as writer:
        for start in range(0, length, BATCH_ROWS):
            table = rows_of(slice(start, start + BATCH_ROWS))
            # A fresh copy, so that the bytes depend on the values and not on how they lay in memory.
            writer.write_table(table.take(list(range(len(table)))).combine_chunks().cast(schema))
    return path


def _write_records(records: Iterable[Any], stem: Path, name: str) -> Path:
    path = stem.with_suffix(".jsonl")
    with path.open("w", encoding="ascii", newline="\n") as file:
        for number, record in enumerate(records, 1):
            try:
                file.write(json.dumps(record, default=_as_json) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{name}, record {number}: not a plain record ({error}). Make it a dict.") from error
    return path


def _as_json(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | Path):
        return str(value)
    if isinstance(value, bytes) and value.decode(errors="ignore").encode() == value:
        return value.decode()
    # Such as a picture. As an object it is named if it is unused, and refused where text is needed.
    return {"python_type": type(value).__name__}
