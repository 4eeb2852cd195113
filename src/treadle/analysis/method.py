"""The choices that a comparison of runs rests on. They are the flags of `compare` and `report`."""

import os
from dataclasses import dataclass

from treadle.analysis import laws
from treadle.settings.values import Amount


@dataclass(frozen=True, kw_only=True)
class Method:
    baseline: tuple[str, ...] = ()
    """The runs to judge the others against: their folders, or settings that pick them, such as optim.name=adamw."""
    metric: str | None = None
    """A held-out figure of which less is better, such as macro_loss or SOURCE/bpb. Default: loss, or bpb."""
    scales: tuple[Amount, ...] = ()
    """Budgets in FLOPs; a run counts at the nearest. Default: runs within 25% of each other are one scale."""
    asymptote: Amount = laws.ASYMPTOTE
    """The loss that endless compute would reach."""
    exponent: Amount = laws.EXPONENT
    """Of the scaling law that turns a lower loss into a speedup."""
    horizons: tuple[Amount, ...] = (1e21, 1e23)
    """Budgets at which gate 2 compares the fitted laws."""

    @property
    def baseline_folders(self) -> list[str]:
        return [name for name in self.baseline if os.path.exists(name)]
