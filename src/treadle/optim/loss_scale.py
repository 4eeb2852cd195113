"""Loss scaling for fp16, in which small gradients would round to zero (Micikevicius et al. 2018)."""

from dataclasses import dataclass

GROWTH_STEPS = 1000
"""After this many steps without an overflow, the scale doubles."""
LARGEST = 2.0**24


@dataclass(frozen=True)
class LossScale:
    """A power of two, so that dividing it out is exact. torch's GradScaler would need a torch optimizer to wrap."""

    value: float = 2.0**16
    steady_steps: int = 0

    @property
    def can_shrink(self) -> bool:
        """At 1 the scale is not to blame for a gradient that is not finite."""
        return self.value > 1

    def after(self, overflowed: bool) -> "LossScale":
        if overflowed:
            return LossScale(self.value / 2)
        if self.steady_steps + 1 == GROWTH_STEPS:
            return LossScale(min(2 * self.value, LARGEST))
        return LossScale(self.value, self.steady_steps + 1)
