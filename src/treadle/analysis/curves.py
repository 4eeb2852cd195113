"""A run's metrics.jsonl as a curve for each metric. The file is read once, and only its numbers are kept."""

import json
import operator
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import InputError
from treadle.run.metrics import FILE


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Curves:
    def __init__(self, run: Path) -> None:
        self._tables: dict[tuple[str, ...], array] = defaultdict(lambda: array("d"))
        """For each set of keys that lines have, those lines' values end to end. A run has only a few such sets."""
        self.last_lists: dict[str, tuple[int, list[Any]]] = {}
        """For a metric that is a list, such as a router's counts: its last step and value."""
        if (run / FILE).exists():
            self._read(run / FILE)
        self._tables_with: dict[str, list[tuple[str, ...]]] = {}
        for keys in self._tables:
            for name in keys:
                self._tables_with.setdefault(name, []).append(keys)
        self._tables_with.pop("step", None)

    def _read(self, path: Path) -> None:
        with path.open(encoding="utf-8", errors="replace") as file:
            for number, text in enumerate(file, 1):
                if not text.endswith("\n"):  # the run is writing it, or was killed as it did
                    break
                try:
                    self._add(json.loads(text))
                except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
                    raise InputError(f"{path}, line {number}: not a line of metrics. Delete it.") from error

    def _add(self, line: dict[str, Any]) -> None:
        step = operator.index(line["step"])
        try:
            values = array("d", line.values())
        except TypeError:  # it has a null, a list or text
            self.last_lists |= {key: (step, value) for key, value in line.items() if isinstance(value, list)}
            line = {key: value for key, value in line.items() if isinstance(value, int | float)}
            values = array("d", line.values())
        self._tables[tuple(line)].extend(values)

    @property
    def names(self) -> list[str]:
        """In the order in which they were first logged."""
        return list(self._tables_with)

    def __contains__(self, name: str) -> bool:
        return name in self._tables_with

    def __getitem__(self, name: str) -> Curve:
        """A metric that was never logged has an empty curve."""
        if name not in self:
            return Curve(np.zeros(0, int), np.zeros(0))
        steps = self._column("step", self._tables_with[name]).astype(np.int32)
        values = self._column(name, self._tables_with[name])
        if len(self._tables_with[name]) == 1:
            return Curve(steps, values)
        order = steps.argsort(kind="stable")
        return Curve(steps[order], values[order])

    def _column(self, name: str, tables: list[tuple[str, ...]]) -> np.ndarray:
        parts = [np.asarray(self._tables[keys])[keys.index(name) :: len(keys)] for keys in tables]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def against(self, name: str, x_name: str) -> tuple[np.ndarray, np.ndarray]:
        """x and y of one metric against another, such as tokens. A step that was not logged gets an interpolated x."""
        curve, x_curve = self[name], self[x_name]
        x_steps = np.append(0, x_curve.steps)
        known = curve.steps <= x_steps[-1]
        x = np.interp(curve.steps[known], x_steps, np.append(0, x_curve.values))
        return x, curve.values[known]
