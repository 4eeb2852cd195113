"""metrics.jsonl: a JSON object a line, each flushed."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from treadle.errors import notice
from treadle.storage.files import naming_full_disk, replacing, to_json, write_text

FILE = "metrics.jsonl"
DAMAGED = "metrics-damaged.txt"
TAIL_BYTES = 2**22


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """A line that is damaged, or that a kill cut short, is left out."""
    if not (run / FILE).exists():
        return []
    with (run / FILE).open("rb") as file:
        return _sound_lines(file)


def last_metrics(run: Path) -> list[dict[str, Any]]:
    """Those at the end of the file, however long it is."""
    if not (run / FILE).exists():
        return []
    with (run / FILE).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - TAIL_BYTES))
        return _sound_lines(file)


def _sound_lines(file: BinaryIO) -> list[dict[str, Any]]:
    return [metrics for metrics in map(_parsed, _whole_lines(file)) if metrics is not None]


def _whole_lines(file: BinaryIO) -> Iterator[bytes]:
    return (line for line in file if line.endswith(b"\n"))


def _parsed(line: bytes) -> dict[str, Any] | None:
    """None if it is not a line of metrics."""
    try:
        metrics = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    is_metrics = isinstance(metrics, dict) and isinstance(metrics.get("step"), int)
    return metrics if is_metrics else None


def _keep_up_to(path: Path, last_step: int) -> None:
    """Drop the lines of later steps. Damaged lines, such as a power cut leaves, move to a file of their own."""
    damaged_path = path.with_name(DAMAGED)
    damaged_numbers = []
    with replacing(path) as scratch, path.open("rb") as old, scratch.open("wb") as new:
        for number, line in enumerate(_whole_lines(old), 1):
            metrics = _parsed(line)
            if metrics is None:
                damaged_numbers.append(number)
                with damaged_path.open("ab") as damaged:
                    damaged.write(line)
            elif metrics["step"] <= last_step:
                new.write(line)
        new.flush()
        os.fsync(new.fileno())
    if damaged_numbers:
        notice(
            f"{path}, line {damaged_numbers[0]}: not a line of metrics. It has been moved to {damaged_path}, "
            f"as has every such line ({len(damaged_numbers):,} in all). Training is not affected."
        )


class MetricsFile:
    def __init__(self, run: Path, resumed_after: int | None) -> None:
        """Lines past the checkpoint are dropped, as those steps will run again."""
        if resumed_after is not None and (run / FILE).exists():
            _keep_up_to(run / FILE, resumed_after)
        else:
            write_text(run / FILE, "")
        self._file = (run / FILE).open("a", encoding="utf-8")

    def write(self, metrics: Mapping[str, Any]) -> None:
        with naming_full_disk(self._file.name):
            self._file.write(to_json(metrics) + "\n")
            self._file.flush()

    def close(self) -> None:
        with naming_full_disk(self._file.name):  # it tries once more to write what could not be written
            self._file.close()
