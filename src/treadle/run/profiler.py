"""A trace of some steps, written to profile/rank-N.json in the run folder."""

from pathlib import Path
from typing import Self

import torch

from treadle import collectives
from treadle.settings.run import ProfileSettings


class Profiler:
    def __init__(self, settings: ProfileSettings, run: Path, steps: int) -> None:
        start = min(settings.start, steps - 1)
        self.window = range(start, start + settings.count) if collectives.rank() in settings.ranks else range(0)
        self.file = run / "profile" / f"rank-{collectives.rank()}.json"
        self._trace: torch.profiler.profile | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._finish()

    def before(self, step: int) -> None:
        if step not in self.window:
            self._finish()
        elif self._trace is None:
            self._trace = torch.profiler.profile()
            self._trace.start()

    def _finish(self) -> None:
        if self._trace is not None:
            self._trace.stop()
            self.file.parent.mkdir(exist_ok=True)
            self._trace.export_chrome_trace(str(self.file))
            self._trace = None
