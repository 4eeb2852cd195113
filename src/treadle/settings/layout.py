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
    pipeline: Size = 1
    """Ranks that share the layers."""
    schedule: Literal["1f1b", "zero-bubble", "dualpipe-v"] = "1f1b"
    """The order of a pipeline's work."""
