"""How a run is spread over ranks. None of this changes its result."""

from dataclasses import dataclass
from typing import Literal

from treadle.settings.values import Size


@dataclass(frozen=True, kw_only=True)
class LayoutSettings:
    """Degrees of parallelism. The ranks left over replicate."""

    shard: Size = 1
    """Ranks that share one copy of the weights (FSDP)."""
    expert: Size = 1
    """Ranks that share the experts."""
    transport: Literal["all-to-all", "ring"] = "all-to-all"
    """Send a token only to the ranks that have its experts, or round all of them."""
    pipeline: Size = 1
    """Ranks that share the layers."""
    schedule: Literal["1f1b", "zero-bubble", "dualpipe-v"] = "1f1b"
    """The order of a pipeline's work. Under dualpipe-v each rank has two stages."""
    layers: tuple[Size, ...] = ()
    """Layers in each stage of the pipeline. Default: even."""

    @property
    def degree(self) -> int:
        """Ranks that together hold one copy of the model."""
        return self.shard * self.expert * self.pipeline

    @property
    def stages(self) -> int:
        return self.pipeline * (2 if self.schedule == "dualpipe-v" else 1)
