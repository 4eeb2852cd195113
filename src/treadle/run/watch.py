"""Norms of whole tensors around one update. Steps that are not watched pay nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import collectives
from treadle.optim.optimizer import Optimizer
from treadle.settings.run import WatchSettings

DECADES = range(-12, 4)
"""A histogram counts the magnitudes in [10^n, 10^(n+1)) for these n. Its ends take all that lies beyond."""


def watched_targets(settings: WatchSettings, step: int) -> Sequence[str]:
    """What to measure at this step, which is nothing except every --watch.every steps."""
    is_due = settings.every > 0 and (step + 1) % settings.every == 0
    return settings.targets if is_due else ()


class Watch:
    """Made before the update, when the gradients are not yet clipped, and finished after it."""

    def __init__(self, settings: WatchSettings, step: int, optimizer: Optimizer) -> None:
        self.settings = settings
        self.optimizer = optimizer
        self.figures: dict[str, Any] = {}
        self.before: dict[str, Tensor] | None = None
        targets = watched_targets(settings, step)
        if not targets:
            return
        now = {"gradients": optimizer.gradients(), "parameters": optimizer.masters, "optimizer": optimizer.state()}
        for target in targets:
            if target == "updates":
                self.before = {name: weight.clone() for name, weight in optimizer.masters.items()}
            elif target in now:
                self._measure(target, now[target])

    def finish(self) -> dict[str, Any]:
        if self.before is not None:
            self._measure("updates", {name: self.optimizer.masters[name] - old for name, old in self.before.items()})
        return self.figures

    def _measure(self, target: str, tensors: Mapping[str, Tensor]) -> None:
        squares = {name: float(square) for name, square in collectives.squared_norms(tensors).items()}
        self.figures[f"norm/{target}"] = sum(squares.values()) ** 0.5
        self.figures |= {f"norm/{target}/{name}": square**0.5 for name, square in squares.items()}
        if self.settings.histograms:
            counts = collectives.totals(_histogram, tensors)
            self.figures |= {f"histogram/{target}/{name}": found.long().tolist() for name, found in counts.items()}


def _histogram(values: Tensor) -> Tensor:
    decades = values.float().abs().log10().floor().clamp(DECADES[0], DECADES[-1]).long()
    return torch.bincount(decades.flatten() - DECADES[0], minlength=len(DECADES))
