"""What a layout costs a rank in memory, in bytes sent and in time; and which layouts fit, the best first."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from treadle.analysis.hardware import BYTES_A_SECOND, GPUS_A_MACHINE, Hardware
from treadle.analysis.memory import Sizes, rank_memory
from treadle.errors import SettingsError
from treadle.job import Job
from treadle.ops import device as devices
from treadle.parallel.grid import AXES, Grid
from treadle.parallel.microbatch import Microbatching, choose_microbatching, state_bytes
from treadle.parallel.refusals import find_problem, make_grid
from treadle.settings.layout import LayoutSettings
from treadle.settings.run import ShapedSettings

USABLE = 0.9
"""Of a GPU's memory. The rest goes to its context, to communication buffers and to gaps between tensors."""
DEEPEST_PIPELINE = 16
UNCOMPILED = 1.1
"""A guess at the price of the schedules under which PyTorch cannot compile the layers."""


@dataclass(frozen=True)
class Placement:
    """A job on some hardware, under the layout of `settings`."""

    job: Job
    sizes: Sizes
    hardware: Hardware
    settings: ShapedSettings
    grid: Grid
    micro: Microbatching
    refusal: str | None
    """What `train` would say, if it would not even try."""

    @cached_property
    def microbatches(self) -> tuple[int, int]:
        """Their count and their rows, at the run's largest batch."""
        s = self.settings
        largest = max(self.job.stream.size(0), *(rows for _, rows in s.batch_schedule), 1)
        return self.grid.microbatches(largest, self.micro.rows, fixed=s.micro_rows is not None)

    @cached_property
    def memory(self) -> dict[str, int]:
        """Bytes by use, on the rank that needs most."""
        ranks = range(0, self.grid.ranks, self.grid.peers)
        uses = (rank_memory(self.sizes, self.settings, self.grid, self.micro, self.microbatches, r) for r in ranks)
        return max(uses, key=lambda use: sum(use.values()))

    @property
    def fits(self) -> bool:
        usable = USABLE if devices.is_accelerator(self.hardware.device) else 1
        return self.refusal is None and sum(self.memory.values()) <= usable * self.hardware.memory

    @property
    def idle_share(self) -> float:
        return self.grid.idle_share(self.microbatches[0], recompute=self.micro.recompute != "none")

    @cached_property
    def sent(self) -> dict[str, int]:
        """Bytes that the rank with most layers sends in a step, along each axis of the grid."""
        grid, model, (count, rows) = self.grid, self.job.model, self.microbatches
        pipeline, replicas, shards, experts = grid.shape
        rank = max(range(0, grid.ranks, grid.peers), key=self._layers)
        stacks, held = self.sizes.routed, grid.held(rank)
        tokens, width = count * rows * self.job.seq_len, model.head().weight.shape[1]

        def summed(copies: int, routed: bool) -> float:
            values = sum(n for p, n in held.items() if p.requires_grad and (p in stacks) == routed)
            return 2 * 4 * values * (copies - 1) / copies

        # Weights are gathered for both passes of each microbatch, but in a pipeline only once a step.
        gathers, sums = (2 * count, count) if pipeline == 1 else (1, 1)
        sharded = (shards - 1) * sum(n * 4 * (gathers + sums * p.requires_grad) for p, n in held.items())
        trips = 2 * (3 if self.micro.recompute == "all" else 2)  # there and back, in each pass
        others = self.sizes.ranks_visited(grid.layout) * (experts - 1) / experts
        routed = trips * others * tokens * width * self.sizes.value * self._layers(rank)
        links = min(2, pipeline - 1) * len(grid.stages(0))  # activations go one way, gradients the other
        amounts = (
            links * tokens * width * 4,
            summed(replicas * experts, False) + summed(replicas, True),
            sharded,
            routed,
        )
        return dict(zip(AXES, map(round, amounts), strict=True))

    def seconds(self, flops_a_second: float) -> float:
        """A rough step time, for ranking: the busiest rank's arithmetic, its sends, and its idle time."""
        grid, (count, rows) = self.grid, self.microbatches
        layers = max(map(self._layers, range(0, grid.ranks, grid.peers))) / max(1, sum(grid.layers)) or 1
        passes = (3 if self.micro.recompute == "none" else 4) * (1 if grid.layout.schedule == "1f1b" else UNCOMPILED)
        flops = passes * self.job.model.flops(self.job.seq_len).attended * layers * count * rows * self.job.seq_len
        spans = [math.prod(grid.shape[axis:]) for axis in range(len(AXES))]
        rates = [BYTES_A_SECOND["within" if span <= GPUS_A_MACHINE else "between"] for span in spans]
        sending = sum(amount / rate for amount, rate in zip(self.sent.values(), rates, strict=True))
        return (flops / flops_a_second + sending) / (1 - self.idle_share)

    def _layers(self, rank: int) -> int:
        return sum(self.grid.layers[stage] for stage in self.grid.stages(rank))


def place(job: Job, hardware: Hardware, settings: ShapedSettings, sizes: Sizes | None = None) -> Placement:
    """With the microbatches that `train` would choose there. A layout that cannot work is refused, as it would be."""
    if not hardware.here:
        settings = replace(settings, ranks=hardware.ranks, precision=settings.precision or "bf16")
    grid, refusal = make_grid(settings, job.model), None
    try:
        state = state_bytes(job.model, settings, device=hardware.device)
        micro = choose_microbatching(job.model, settings, hardware.device, hardware.memory, state, hardware.cores)
    except SettingsError as error:
        micro = Microbatching(settings.micro_rows or grid.group, recompute=settings.recompute or "all")
        refusal = str(error)
    return Placement(
        job, sizes or Sizes(job, hardware.device, settings.precision), hardware, settings, grid, micro, refusal
    )


def fitting(job: Job, hardware: Hardware, flops_a_second: float) -> list[Placement]:
    found, sizes = [], Sizes(job, hardware.device, job.settings.precision or "bf16")
    for layout in _layouts(job, hardware.ranks):
        settings = replace(job.settings, layout=layout)
        try:
            placement = place(job, hardware, settings, sizes)
            if not (placement.fits or placement.refusal or settings.recompute):
                placement = place(job, hardware, replace(settings, recompute="all"), sizes)
        except SettingsError:
            continue
        found += [placement] * placement.fits
    return sorted(found, key=lambda placement: (placement.seconds(flops_a_second), placement.grid.layout.degree))


def _layouts(job: Job, ranks: int) -> Iterator[LayoutSettings]:
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    for shard, expert, pipeline in itertools.product(divisors, repeat=3):
        # Shards fill a machine or all that is left: the degrees between rarely win, and would make ranking slow.
        left = ranks // (expert * pipeline)
        useful = shard * expert <= GPUS_A_MACHINE or shard == left or pipeline == 1
        for schedule in ("1f1b", "zero-bubble", "dualpipe-v") if pipeline > 1 else ("1f1b",):
            layout = LayoutSettings(shard=shard, expert=expert, pipeline=pipeline, schedule=schedule)
            within = useful and expert <= GPUS_A_MACHINE and pipeline <= DEEPEST_PIPELINE
            if within and find_problem(Grid(layout, ranks, job.model), job.settings) is None:
                yield layout
