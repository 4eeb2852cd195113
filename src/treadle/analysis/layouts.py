"""What a layout costs a rank in memory, in bytes sent and in time; and which layouts fit, the best first."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final

from torch import nn

from treadle.analysis.hardware import BYTES_A_SECOND, GPUS_A_MACHINE, Hardware
from treadle.analysis.memory import FP32_BYTES, Sizes, rank_memory
from treadle.errors import SettingsError
from treadle.job import Job
from treadle.ops import device as devices
from treadle.parallel.grid import AXES, Grid
from treadle.parallel.memory import frozen_bytes, state_bytes, with_offloading_decided
from treadle.parallel.microbatch import Microbatching, choose_microbatching, is_stateless
from treadle.parallel.refusals import find_problem, make_grid, refuse_pipeline
from treadle.settings.layout import LayoutSettings
from treadle.settings.run import Settings, ShapedSettings

USABLE = 0.9
"""Of a GPU's memory. The rest goes to its context, to communication buffers and to gaps between tensors."""
DEEPEST_PIPELINE = 16
SCHEDULES: Final = ("1f1b", "zero-bubble", "dualpipe-v")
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
        scheduled_rows = [rows for _, rows in self.settings.batch_schedule]
        largest = max(self.job.stream.size(0), *scheduled_rows, 1)
        rows = self.sizes.post_training.trained_rows(largest)
        return self.grid.microbatches(rows, self.micro.rows, fixed=self.settings.micro_rows is not None)

    @cached_property
    def memory(self) -> dict[str, int]:
        """Bytes by use, on the rank that needs most."""
        by_rank = []
        for rank in self._pipeline_ranks:
            by_rank.append(rank_memory(self.sizes, self.settings, self.grid, self.micro, self.microbatches, rank))
        memory = max(by_rank, key=lambda uses: sum(uses.values()))
        if self.job.frozen:
            memory["frozen models"] = frozen_bytes(self.job.frozen_models, self.settings, self.hardware.device)
        post_training = self.sizes.post_training
        unsharded = post_training.workload.unsharded_models
        if unsharded:
            memory["reward models"] = frozen_bytes(unsharded, self.settings, self.hardware.device, sharded=False)
        if self.job.updates_per_step > 1 and not self.sizes.on_accelerator:  # it is kept in the host's memory
            memory["snapshot"] = memory["gradients"] // self.micro.workers + memory["optimizer"] + memory["ema"]
        if post_training.workload.completions:
            memory["generation"] = self._generation_bytes(memory)
        return memory

    def _generation_bytes(self, memory: Mapping[str, int]) -> int:
        """What generating adds to the peak. A GPU reuses the passes' memory for it, and a CPU's heap mostly cannot."""
        sizes = self.sizes
        passes = memory["activations"] + memory["loss"] + memory["gathered"]
        whole_model = 0
        if self.grid.layout.degree > 1:
            whole_model = frozen_bytes([self.job.model], self.settings, self.hardware.device, sharded=False)
        spare = self.hardware.memory - (sum(memory.values()) - passes) - whole_model
        cache = sizes.post_training.cache_bytes(self.grid.ranks, sizes.on_accelerator, sizes.value_bytes, spare)
        if sizes.on_accelerator:
            return max(0, whole_model + cache - passes)
        return whole_model + cache

    def flags(self) -> list[str]:
        """What the command needs, beside its own flags and --ranks, to train in this way."""
        flags = self.grid.flags().split()[2:]  # without --ranks N
        if self.settings.recompute != self.job.settings.recompute:
            flags += ["--recompute", self.micro.recompute]
        return flags

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        usable = USABLE if devices.is_accelerator(self.hardware.device) else 1
        return self.refusal is None and self.peak_bytes <= usable * self.hardware.memory

    @property
    def idle_share(self) -> float:
        count, _ = self.microbatches
        return self.grid.idle_share(count, recompute=self.micro.recompute != "none")

    @cached_property
    def sent(self) -> dict[str, int]:
        """Bytes that the rank with most layers sends in a step, along each axis of the grid."""
        rank = max(self._pipeline_ranks, key=self._layers)
        count, rows = self.microbatches
        width = self.job.model.head().weight.shape[1]
        hidden_values = count * rows * self.job.seq_len * width
        local_sizes = self.grid.held(rank)
        amounts = (
            self._sent_between_stages(hidden_values),
            self._sent_between_replicas(local_sizes),
            self._sent_between_shards(local_sizes),
            self._sent_to_experts(hidden_values, self._layers(rank)),
        )
        return {axis: round(amount) for axis, amount in zip(AXES, amounts, strict=True)}

    def seconds(self, flops_a_second: float) -> float:
        """A rough step time, for ranking: the busiest rank's arithmetic, its sends, and its idle time."""
        count, rows = self.microbatches
        seq_len = self.job.seq_len
        most_layers = max(self._layers(rank) for rank in self._pipeline_ranks)
        share_of_model = most_layers / sum(self.grid.layers) if most_layers else 1
        # A backward pass costs two forward passes.
        passes: float = 3 + self.micro.recomputed_share
        if self.grid.layout.schedule != "1f1b":
            passes *= UNCOMPILED
        flops = passes * self.job.model.flops(seq_len).attended * share_of_model * count * rows * seq_len

        send_times = []
        for index, amount in enumerate(self.sent.values()):
            ranks_spanned = math.prod(self.grid.shape[index:])
            link = "within" if ranks_spanned <= GPUS_A_MACHINE else "between"
            send_times.append(amount / BYTES_A_SECOND[link])
        return (flops / flops_a_second + sum(send_times)) / (1 - self.idle_share)

    @property
    def _pipeline_ranks(self) -> range:
        """One rank for each place in the pipeline. Its peers hold and send as much as it does."""
        return range(0, self.grid.ranks, self.grid.peers)

    def _layers(self, rank: int) -> int:
        return sum(self.grid.layers[stage] for stage in self.grid.stages(rank))

    def _sent_between_stages(self, hidden_values: int) -> int:
        neighbours = min(2, self.grid.layout.pipeline - 1)  # activations go one way, gradients the other
        return neighbours * len(self.grid.stages(0)) * hidden_values * FP32_BYTES

    def _sent_between_replicas(self, local_sizes: Mapping[nn.Parameter, int]) -> float:
        _, replicas, _, expert_ranks = self.grid.shape
        dense_values = 0
        routed_values = 0
        for parameter, size in local_sizes.items():
            if not parameter.requires_grad:
                continue
            if parameter in self.sizes.routed:
                routed_values += size
            else:
                dense_values += size
        # The ranks of an expert group hold different experts, and a copy each of all the rest.
        return _all_reduce_bytes(dense_values, replicas * expert_ranks) + _all_reduce_bytes(routed_values, replicas)

    def _sent_between_shards(self, local_sizes: Mapping[nn.Parameter, int]) -> int:
        count, _ = self.microbatches
        # Weights are gathered for both passes of each microbatch, but in a pipeline only once a step.
        if self.grid.layout.pipeline == 1:
            gathers = 2 * count
            reductions = count
        else:
            gathers = 1
            reductions = 1
        sent = 0
        for parameter, size in local_sizes.items():
            sent += size * gathers * self.sizes.held_bytes
            if parameter.requires_grad:
                sent += size * reductions * FP32_BYTES
        return (self.grid.layout.shard - 1) * sent

    def _sent_to_experts(self, hidden_values: int, layers: int) -> float:
        layout = self.grid.layout
        passes = 3 if self.micro.recompute == "all" else 2
        other_ranks = self.sizes.ranks_visited(layout) * (layout.expert - 1) / layout.expert
        return 2 * passes * other_ranks * hidden_values * self.sizes.value_bytes * layers  # there and back


def _all_reduce_bytes(values: int, ranks: int) -> float:
    """What each rank of a ring sends."""
    return 2 * FP32_BYTES * values * (ranks - 1) / ranks


def place(job: Job, hardware: Hardware, settings: ShapedSettings, sizes: Sizes | None = None) -> Placement:
    """With the microbatches that `train` would choose there. A layout that cannot work is refused, as it would be."""
    if not hardware.here:
        settings = replace(settings, ranks=hardware.ranks, precision=settings.precision or hardware.precision)
    if sizes is None:
        sizes = Sizes(job, hardware.device, settings.precision)
    refuse_pipeline(job, settings)
    grid = make_grid(settings, job.model)
    settings = with_offloading_decided(job.model, settings, hardware.device, hardware.memory)
    refusal = None
    try:
        state = state_bytes(job.model, settings, device=hardware.device)
        state += frozen_bytes(job.frozen_models, settings, hardware.device)
        state += frozen_bytes(job.workload.unsharded_models, settings, hardware.device, sharded=False)
        cores = hardware.cores if is_stateless(job.objective) else 1
        micro = choose_microbatching(job.model, settings, hardware.device, hardware.memory, state, cores)
    except SettingsError as error:
        # Too little memory is an answer, not an error: plan the leanest microbatches.
        micro = Microbatching(settings.micro_rows or grid.group, recompute=settings.recompute or "all")
        refusal = str(error)
    return Placement(job, sizes, hardware, settings, grid, micro, refusal)


def is_layout_open(settings: Settings, hardware: Hardware) -> bool:
    """Whether the plan chooses the layout: on hardware that is not here, unless the user gave one."""
    return not hardware.here and not any(key.startswith("layout.") for key in settings.given)


def fitting(job: Job, hardware: Hardware, flops_a_second: float) -> list[Placement]:
    """The layouts that fit in memory, the fastest first."""
    sizes = Sizes(job, hardware.device, job.settings.precision or hardware.precision)
    placements = []
    for layout in _candidate_layouts(job, hardware.ranks):
        settings = replace(job.settings, layout=layout)
        try:
            placement = place(job, hardware, settings, sizes)
            may_recompute = placement.refusal is None and settings.recompute is None
            if may_recompute and not placement.fits:
                placement = place(job, hardware, replace(settings, recompute="all"), sizes)
        except SettingsError:
            continue
        if placement.fits:
            placements.append(placement)
    return sorted(placements, key=lambda placement: (placement.seconds(flops_a_second), placement.grid.layout.degree))


def _candidate_layouts(job: Job, ranks: int) -> Iterator[LayoutSettings]:
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    for shard, expert, pipeline in itertools.product(divisors, repeat=3):
        if expert > GPUS_A_MACHINE or pipeline > DEEPEST_PIPELINE:
            continue
        # In a pipeline, shards stay within a machine or take all the ranks that are left.
        # The degrees between rarely win, and would make ranking slow.
        within_machine = shard * expert <= GPUS_A_MACHINE
        takes_the_rest = shard == ranks // (expert * pipeline)
        if pipeline > 1 and not within_machine and not takes_the_rest:
            continue
        for schedule in SCHEDULES:
            if pipeline == 1 and schedule != "1f1b":
                continue
            layout = LayoutSettings(shard=shard, expert=expert, pipeline=pipeline, schedule=schedule)
            if find_problem(Grid(layout, ranks, job.model), job.settings) is None:
                yield layout
