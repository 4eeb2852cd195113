"""Loss scaling for fp16, in which small gradients would round to zero (Micikevicius et al. 2018)."""

import torch

from treadle.optim.optimizer import Optimizer

FIRST = 2.0**16
LARGEST = 2.0**24
GROWTH_STEPS = 1000
"""After this many steps without an overflow, the scale doubles."""


class LossScale:
    """A power of two, so that dividing it out is exact. In any other precision it stays 1, and does nothing.

    torch's GradScaler is of no use here, as it works through a torch optimizer.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.enabled = dtype == torch.float16
        self.value = FIRST if self.enabled else 1.0
        self.steady_steps = 0

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        if self.value != 1:
            optimizer.scale_gradients(1 / self.value)

    def update(self, overflowed: bool) -> None:
        if not self.enabled:
            return
        self.steady_steps += 1
        if overflowed:
            self.value /= 2
            self.steady_steps = 0
        elif self.steady_steps == GROWTH_STEPS:
            self.value = min(2 * self.value, LARGEST)
            self.steady_steps = 0

    def state(self) -> dict[str, float] | None:
        return {"value": self.value, "steady_steps": self.steady_steps} if self.enabled else None

    def restore(self, state: dict[str, float] | None) -> None:
        """A run may resume in another precision, so either side can be without a scale."""
        if self.enabled and state is not None:
            self.value = state["value"]
            self.steady_steps = int(state["steady_steps"])
