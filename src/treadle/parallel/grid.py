"""The arithmetic of a layout: who holds what, and how rows are cut. It needs no process group.

Ranks form a grid of pipeline x replica x shard x expert, the last varying fastest so that it stays inside a machine.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from treadle.collectives import chunk
from treadle.models.base import Model, PipelineModel
from treadle.models.parameters import Role, specs
from treadle.models.precision import fp32_names
from treadle.settings.layout import LayoutSettings

AXES = ("pipeline", "replica", "shard", "expert")
MICROBATCHES_A_STAGE = 4
"""A pipeline aims at this many: more would hardly shorten its idle time, and would make each one small."""

_stack_names: WeakKeyDictionary[Model, list[str]] = WeakKeyDictionary()
_fp32_names: WeakKeyDictionary[Model, list[str]] = WeakKeyDictionary()


class RankShare(NamedTuple):
    """Counts of parameters on one rank."""

    held: int
    trained: int
    """Those of them that have gradients and optimizer state."""
    gathered: int
    """Held in addition, whole, while sharded layers compute."""
    packed: int = 0
    """Those of the held ones that are the bytes of quantized matrices."""


@dataclass(frozen=True)
class Grid:
    layout: LayoutSettings
    ranks: int
    model: Model

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The number of ranks along each of AXES."""
        return self.layout.pipeline, self.ranks // self.layout.degree, self.layout.shard, self.layout.expert

    @property
    def peers(self) -> int:
        """Ranks that run the same layers, and so divide a step's rows among them."""
        return self.ranks // self.layout.pipeline

    @property
    def group(self) -> int:
        """The number of rows that no cut may separate."""
        return self.model.row_group or 1

    @property
    def layers(self) -> tuple[int, ...]:
        """The number of layers in each stage."""
        if self.layout.layers:
            return self.layout.layers
        each, extra = divmod(len(self.model.blocks()), self.layout.stages)
        return tuple(each + 1 if stage < extra else each for stage in range(self.layout.stages))

    def stages(self, rank: int) -> list[int]:
        """The stages that a rank holds: one, or under dualpipe-v one from each end."""
        first = rank // self.peers
        if self.layout.schedule == "dualpipe-v":
            return [first, self.layout.stages - 1 - first]
        return [first]

    def blocks(self, stage: int) -> list[nn.Module]:
        start = sum(self.layers[:stage])
        return list(self.model.blocks())[start : start + self.layers[stage]]

    def modules(self, stage: int) -> list[nn.Module]:
        """The modules whose parameters the stage uses."""
        if self.layout.pipeline == 1 or not isinstance(self.model, PipelineModel):
            return [self.model]
        first, last = self.model.ends()
        modules = self.blocks(stage)
        if stage == 0:
            modules = [*first, *modules]
        if stage == self.layout.stages - 1:
            modules = [*modules, *last]
        return modules

    def never_sharded(self) -> set[nn.Parameter]:
        """What both ends of a pipeline use, and the small parameters that FSDP would round to half precision."""
        if self.model not in _fp32_names:  # a plan asks about hundreds of grids
            _fp32_names[self.model] = fp32_names(self.model)
        whole = set(map(self.model.get_parameter, _fp32_names[self.model]))
        whole |= {parameter for parameter in self.model.parameters() if parameter.ndim == 0}
        if self.layout.pipeline > 1:
            whole |= _parameters(self.modules(0)) & _parameters(self.modules(self.layout.stages - 1))
        return whole

    def rows(self, size: int, rank: int) -> tuple[int, int]:
        """A rank's rows [start, stop) of `size`. Where the groups do not divide, the first ranks take one more."""
        each, extra = divmod(math.ceil(size / self.group), self.peers)

        def first_row(peer: int) -> int:
            groups_before = peer * each + min(peer, extra)
            return min(size, groups_before * self.group)

        peer = rank % self.peers
        return first_row(peer), first_row(peer + 1)

    def microbatches(self, size: int, most_rows: int, fixed: bool = False) -> tuple[int, int]:
        """How many the busiest rank runs in a step of `size` rows, and the rows in each: `most_rows`, if `fixed`."""
        _, own = self.rows(size, 0)
        stages = self.layout.stages
        if self.layout.pipeline == 1:
            return math.ceil(own / most_rows), min(own, most_rows)
        wanted = min(most_rows, own // (MICROBATCHES_A_STAGE * stages))
        divisors = [rows for rows in range(self.group, wanted + 1, self.group) if own % rows == 0]
        rows = most_rows if fixed else max(divisors, default=self.group)
        count = max(stages, math.ceil(own / rows))
        while self.layout.schedule == "zero-bubble" and count % (count // stages):
            count += 1  # PyTorch runs this schedule in equal rounds, which blank microbatches fill
        return count, rows

    def idle_share(self, microbatches: int, recompute: bool = False) -> float:
        """The pipeline bubble, if forward, input gradient and weight gradient take equally long and sends are free."""
        busy = 3 * microbatches * len(self.stages(0))
        others = self.layout.pipeline - 1
        if self.splits_backward(recompute):
            idle = others
        elif self.layout.schedule == "dualpipe-v":
            idle = 4 * others - 1
        else:
            idle = 3 * others
        return idle / (busy + idle)

    def splits_backward(self, recompute: bool) -> bool:
        """Whether weight gradients are put off to fill idle time. Each would recompute its layer once more."""
        return self.layout.schedule != "1f1b" and not recompute

    def held(self, rank: int) -> dict[nn.Parameter, int]:
        """How many values of each of its stages' parameters a rank holds."""
        whole = self.never_sharded()
        shard = rank // self.layout.expert % self.layout.shard
        held = {}
        for parameter, rows in self._rows_in_use(rank).items():
            if parameter in whole:
                held[parameter] = parameter.numel()
            else:
                own_rows = chunk(range(rows), self.layout.shard, shard)
                held[parameter] = len(own_rows) * parameter.shape[1:].numel()
        return held

    def share(self, rank: int | None = None) -> RankShare:
        """A rank's parameters; by default those of the rank that holds most."""
        if rank is None:
            return max(self.share(first) for first in range(0, self.ranks, self.peers))
        held = self.held(rank)
        trained = sum(count for parameter, count in held.items() if parameter.requires_grad)
        packed = sum(count for parameter, count in held.items() if parameter.dtype == torch.uint8)
        return RankShare(sum(held.values()), trained, self._gathered(rank), packed)

    def _gathered(self, rank: int) -> int:
        """How many values FSDP holds unsharded at once."""
        if self.layout.shard == 1:
            return 0
        whole = self.never_sharded()
        sizes = {}
        for parameter, rows in self._rows_in_use(rank).items():
            sizes[parameter] = 0 if parameter in whole else rows * parameter.shape[1:].numel()
        total = sum(sizes.values())
        if self.layout.pipeline > 1:  # it keeps its stages whole for the length of a step
            return total
        # All that is whole at once: the ends, the block in hand and the next.
        blocks = sorted(sum(sizes[parameter] for parameter in block.parameters()) for block in self.model.blocks())
        return total - sum(blocks[:-2])

    def _rows_in_use(self, rank: int) -> dict[nn.Parameter, int]:
        """The length of each parameter's first axis on this rank, before FSDP cuts it."""
        stacks = expert_stacks(self.model) if self.layout.expert > 1 else set()
        rows = {}
        for stage in self.stages(rank):
            for parameter in _parameters(self.modules(stage)):
                length = len(parameter) if parameter.ndim else 1
                rows[parameter] = length // self.layout.expert if parameter in stacks else length
        return rows

    def flags(self) -> str:
        """The command-line flags that ask for this grid."""
        words = ["--ranks", str(self.ranks)]
        for key, value in vars(self.layout).items():
            if value == getattr(LayoutSettings, key):
                continue
            values = value if isinstance(value, tuple) else [value]
            words += [f"--layout.{key}", *map(str, values)]
        return " ".join(words)


def expert_stacks(model: Model) -> set[nn.Parameter]:
    """The routed experts' weights, each [E, out, in]."""
    if model not in _stack_names:  # a plan asks about hundreds of grids
        _stack_names[model] = [name for name, spec in specs(model).items() if spec.role is Role.EXPERT]
    return {stack for stack in map(model.get_parameter, _stack_names[model]) if stack.ndim == 3}


def _parameters(modules: list[nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters()}
