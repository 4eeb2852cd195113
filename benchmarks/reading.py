"""How long reading records takes beside only parsing the file, and its peak memory at ten times the file.

python benchmarks/reading.py
"""

import csv
import json
import tempfile
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
from common import show
from pyarrow import parquet

from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.tally import Tally

RECORDS = 5000
SENTENCE = "The weaver counts seven sacks of red wool by the river. "


def labelled(number: int) -> dict[str, Any]:
    return {"id": number, "text": f"{number}. {SENTENCE * 4}", "label": "wool"}


def chat(number: int) -> dict[str, Any]:
    turns = [{"from": speaker, "value": f"{number}. {SENTENCE}"} for speaker in ("human", "gpt") * 2]
    return {"conversations": turns, "source": "made up"}


def write(path: Path, rows: list[dict[str, Any]]) -> None:
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=1000, compression="none")
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def only_parsed(path: Path) -> Iterator[Any]:
    if path.suffix == ".parquet":
        for batch in parquet.ParquetFile(path).iter_batches(64):
            yield from batch.to_pylist()
        return
    with path.open(newline="") as file:
        yield from csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)


def as_records(path: Path) -> Iterator[Any]:
    return read_records([str(path)], ReadOptions(), Tally())


def seconds(read: Callable[[Path], Iterator[Any]], path: Path) -> float:
    taken = []
    for _ in range(3):
        started = time.process_time()
        deque(read(path), maxlen=0)
        taken.append(time.process_time() - started)
    return min(taken)


def peak_bytes(path: Path) -> int:
    """Python's own, and the most that Arrow held between records."""
    tracemalloc.start()
    arrow_peak = max(pyarrow.total_allocated_bytes() for _ in as_records(path))
    python_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return python_peak + arrow_peak


def main() -> None:
    samples = {"chat.jsonl": chat, "labels.jsonl": labelled, "labels.csv": labelled, "labels.parquet": labelled}
    with tempfile.TemporaryDirectory() as folder:
        for name, make_row in samples.items():
            path = Path(folder) / name
            write(path, [make_row(number) for number in range(RECORDS)])
            slowdown = seconds(as_records, path) / seconds(only_parsed, path)
            small_peak = peak_bytes(path)
            write(path, [make_row(number) for number in range(10 * RECORDS)])
            print(name)
            show(time_over_parsing=slowdown, peak_mb=small_peak / 2**20, growth_at_10x=peak_bytes(path) / small_peak)


if __name__ == "__main__":
    main()
