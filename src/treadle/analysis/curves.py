"""A run's metrics.jsonl as one curve a figure. The file is read once, and only its numbers are kept."""

import json
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import InputError
from treadle.run.metrics import FILE

_NUMBERS = (float, int, bool)


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Curves:
    def __init__(self, run: Path) -> None:
        self._steps: dict[str, array] = defaultdict(lambda: array("I"))
        self._values: dict[str, array] = defaultdict(lambda: array("d"))
        self.last_lists: dict[str, tuple[int, list[Any]]] = {}
        """For a figure that is a list, such as a router's counts: its last step and value."""
        if (run / FILE).exists():
            self._read(run / FILE)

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
        step = line.pop("step")
        steps, values = self._steps, self._values
        for key, value in line.items():
            if type(value) in _NUMBERS:
                steps[key].append(step)
                values[key].append(value)
            elif type(value) is list:
                self.last_lists[key] = (step, value)

    @property
    def names(self) -> list[str]:
        """In the order in which they were first logged."""
        return list(self._values)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Curve:
        """A figure that was never logged has an empty curve."""
        if name not in self:
            return Curve(np.zeros(0), np.zeros(0))
        return Curve(np.asarray(self._steps[name]), np.asarray(self._values[name]))

    def against(self, name: str, x_name: str) -> tuple[np.ndarray, np.ndarray]:
        """x and y of one figure against another, such as tokens. A step that was not logged gets an interpolated x."""
        curve, x_curve = self[name], self[x_name]
        x_steps = np.append(0, x_curve.steps)
        known = curve.steps <= x_steps[-1]
        x = np.interp(curve.steps[known], x_steps, np.append(0, x_curve.values))
        return x, curve.values[known]
