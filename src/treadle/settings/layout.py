"""How a run is spread over ranks. None of this changes its result."""

from dataclasses import dataclass
from typing import Literal

from treadle.settings.values import Size


@dataclass(frozen=True, kw_only=True)
class LayoutSettings:
    """How the model is split over devices. Any devices left over are used for data parallelism."""

    shard: Size = 1
    """FSDP (ZeRO-3): shard the weights and optimizer state over this many devices."""
    expert: Size = 1
    """Expert parallelism: spread the routed experts over this many devices."""
    transport: Literal["all-to-all", "ring"] = "all-to-all"
    """How tokens reach their experts. all-to-all sends a token only to the devices that hold its experts, and ring
    passes it round all of them."""
    pipeline: Size = 1
    """Pipeline parallelism: split the layers over this many devices."""
    schedule: Literal["1f1b", "zero-bubble", "dualpipe-v"] = "1f1b"
    """The pipeline schedule. Under dualpipe-v, each device holds two stages."""
    layers: tuple[Size, ...] = ()
    """Number of layers in each pipeline stage. Default: an even split."""

    @property
    def degree(self) -> int:
        """Ranks that together hold one copy of the model."""
        return self.shard * self.expert * self.pipeline

    @property
    def stages(self) -> int:
        return self.pipeline * (2 if self.schedule == "dualpipe-v" else 1)
