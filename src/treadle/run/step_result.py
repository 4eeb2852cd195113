"""What one step did, over all ranks."""

import math
from dataclasses import dataclass, field
from typing import Any

from treadle.objectives.totals import StepTotals


@dataclass(frozen=True)
class StepResult:
    sums: StepTotals
    grad_norm: float
    seconds: float = 0.0
    data_seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)
    """From the job's `prepare`, the objective's `describe` and the model's `after_step`."""
    watched: dict[str, Any] = field(default_factory=dict)
    """The norms that --watch.every asks for."""
    loss_scale: float = 1.0
    """What the loss was multiplied by for the backward pass, in fp16."""
    skipped_because: str | None = None
    """Why --skip-steps or --skip-spikes left out its update."""

    @property
    def loss(self) -> float:
        return sum(self.sums.terms.values())

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def overflowed(self) -> bool:
        """The scaled gradients left the range of fp16. The update is skipped, and that is no fault of the run."""
        return self.loss_scale > 1 and math.isfinite(self.loss) and not self.finite

    @property
    def has_targets(self) -> bool:
        return any(self.sums.counts.values())
