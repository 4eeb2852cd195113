"""metrics.jsonl: a JSON object a line, each flushed."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.storage.files import write_text

FILE = "metrics.jsonl"


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """A line that a kill cut short is left out."""
    if not (run / FILE).exists():
        return []
    text = (run / FILE).read_text(encoding="utf-8", errors="replace")
    return [json.loads(line) for line in text.split("\n")[:-1]]


class MetricsFile:
    def __init__(self, run: Path, resumed_after: int | None) -> None:
        """Lines past the checkpoint are dropped, as those steps will run again."""
        kept = []
        if resumed_after is not None:
            kept = [line for line in read_metrics(run) if line["step"] <= resumed_after]
        write_text(run / FILE, "".join(map(_line, kept)))
        self._file = (run / FILE).open("a", encoding="utf-8")

    def write(self, metrics: Mapping[str, Any]) -> None:
        self._file.write(_line(metrics))
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _line(metrics: Mapping[str, Any]) -> str:
    return json.dumps(without_nan(metrics)) + "\n"


def without_nan(value: Any) -> Any:
    """JSON has neither NaN nor infinity, so they become null, at any depth."""
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
