"""The arithmetic of a layout: who holds what, how rows are cut, and what is refused. It needs no process group.

Ranks form a grid of pipeline x replica x shard x expert, the last varying fastest so that it stays inside a machine.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from treadle.collectives import chunk
from treadle.errors import SettingsError
from treadle.models.base import Model, PipelineModel
from treadle.models.parameters import Role, specs
from treadle.settings.layout import LayoutSettings
from treadle.settings.run import ShapedSettings

AXES = ("pipeline", "replica", "shard", "expert")
MICROBATCHES_A_STAGE = 4
"""A pipeline aims at this many: more would hardly shorten its idle time, and would make each one small."""

_stack_names: WeakKeyDictionary[Model, list[str]] = WeakKeyDictionary()


class RankShare(NamedTuple):
    """Counts of parameters on one rank."""

    held: int
    trained: int
    """Those of them that have gradients and optimizer state."""
    gathered: int
    """Held in addition, whole, while sharded layers compute."""


@dataclass(frozen=True)
class Grid:
    layout: LayoutSettings
    ranks: int
    model: Model

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Along AXES."""
        return self.layout.pipeline, self.ranks // self.layout.degree, self.layout.shard, self.layout.expert

    @property
    def peers(self) -> int:
        """Ranks that run the same layers, and so divide a step's rows among them."""
        return self.ranks // self.layout.pipeline

    @property
    def group(self) -> int:
        """Rows that are never parted."""
        return self.model.row_group or 1

    @property
    def layers(self) -> tuple[int, ...]:
        """In each stage."""
        each, extra = divmod(len(self.model.blocks()), self.layout.stages)
        return self.layout.layers or tuple(each + (stage < extra) for stage in range(self.layout.stages))

    def stages(self, rank: int) -> list[int]:
        """One, or the two that face each other across a V."""
        first = rank // self.peers
        return [first, self.layout.stages - 1 - first] if self.layout.schedule == "dualpipe-v" else [first]

    def blocks(self, stage: int) -> list[nn.Module]:
        return list(self.model.blocks())[sum(self.layers[:stage]) : sum(self.layers[: stage + 1])]

    def modules(self, stage: int) -> list[nn.Module]:
        """Those whose parameters the stage uses."""
        if self.layout.pipeline == 1 or not isinstance(self.model, PipelineModel):
            return [self.model]
        first, last = self.model.ends()
        return [*(first if stage == 0 else ()), *self.blocks(stage), *(last if stage == self.layout.stages - 1 else ())]

    def never_sharded(self) -> set[nn.Parameter]:
        """Scalars, and what both ends of a pipeline use."""
        cut = self.layout.pipeline > 1
        first, last = (_parameters(self.modules(stage) if cut else []) for stage in (0, self.layout.stages - 1))
        return {p for p in self.model.parameters() if p.ndim == 0} | first & last

    def rows(self, size: int, rank: int) -> tuple[int, int]:
        """Peers take consecutive groups of rows; the first take one more where they do not divide."""
        each, extra = divmod(math.ceil(size / self.group), self.peers)
        start, stop = (n * each + min(n, extra) for n in (rank % self.peers, rank % self.peers + 1))
        return min(size, start * self.group), min(size, stop * self.group)

    def microbatches(self, size: int, most_rows: int, fixed: bool = False) -> tuple[int, int]:
        """How many the busiest rank runs in a step of `size` rows, and the rows in each: `most_rows`, if `fixed`."""
        own, stages = self.rows(size, 0)[1], self.layout.stages
        if self.layout.pipeline == 1:
            return math.ceil(own / most_rows), min(own, most_rows)
        wanted = min(most_rows, own // (MICROBATCHES_A_STAGE * stages))
        even = [rows for rows in range(self.group, wanted + 1, self.group) if own % rows == 0]
        rows = most_rows if fixed else max(even, default=self.group)
        count = max(stages, math.ceil(own / rows))
        while self.layout.schedule == "zero-bubble" and count % (count // stages):
            count += 1  # PyTorch runs this schedule in equal rounds, which blank microbatches fill
        return count, rows

    def idle_share(self, microbatches: int, recompute: bool = False) -> float:
        """Of a step, if forward, input gradient and weight gradient each take one unit and sends are free."""
        busy = 3 * microbatches * len(self.stages(0))
        others = self.layout.pipeline - 1
        unsplit = 4 * others - 1 if self.layout.schedule == "dualpipe-v" else 3 * others
        idle = others if self.splits_backward(recompute) else unsplit
        return idle / (busy + idle)

    def splits_backward(self, recompute: bool) -> bool:
        """Whether weight gradients are put off to fill idle time. Each would recompute its layer once more."""
        return self.layout.schedule != "1f1b" and not recompute

    def held(self, rank: int) -> dict[nn.Parameter, int]:
        """How many values of each of its stages' parameters a rank holds."""
        shards, whole = self.layout.shard, self.never_sharded()
        index = rank // self.layout.expert % shards
        return {
            p: p.numel() if p in whole else len(chunk(range(rows), shards, index)) * p.shape[1:].numel()
            for p, rows in self._rows_in_use(rank).items()
        }

    def share(self, rank: int | None = None) -> RankShare:
        """A rank's parameters; by default those of the rank that holds most."""
        if rank is None:
            return max(self.share(first) for first in range(0, self.ranks, self.peers))
        held, whole = self.held(rank), self.never_sharded()
        sizes = {p: 0 if p in whole else rows * p.shape[1:].numel() for p, rows in self._rows_in_use(rank).items()}
        gathered = sum(sizes.values())  # a pipeline keeps its stages whole for the length of a step
        if self.layout.pipeline == 1:  # otherwise: the ends, the block in hand and the next
            gathered -= sum(sorted(sum(sizes[p] for p in block.parameters()) for block in self.model.blocks())[:-2])
        trained = sum(count for p, count in held.items() if p.requires_grad)
        return RankShare(sum(held.values()), trained, gathered if self.layout.shard > 1 else 0)

    def _rows_in_use(self, rank: int) -> dict[nn.Parameter, int]:
        own = _parameters([module for stage in self.stages(rank) for module in self.modules(stage)])
        stacks = expert_stacks(self.model) if self.layout.expert > 1 else set()
        return {p: len(p) // (self.layout.expert if p in stacks else 1) if p.ndim else 1 for p in own}

    def problem(self, settings: ShapedSettings) -> str | None:
        """Why this grid cannot run these settings, if it cannot."""
        layout, name, blocks = self.layout, type(self.model).__name__, len(self.model.blocks())
        experts = {len(stack) for stack in expert_stacks(self.model)} if layout.expert > 1 else set()
        if self.ranks % layout.degree:
            return f"This layout takes {layout.degree} ranks or a multiple of that, and the run has {self.ranks}."
        if layout.shard > 1 and not blocks:
            return f"The model ({name}) lists no blocks, so --layout.shard has nothing to gather one at a time."
        if layout.expert > 1 and not experts:
            return f"The model ({name}) has no routed experts for --layout.expert to share out."
        if any(count % layout.expert for count in experts):
            return f"--layout.expert {layout.expert} does not divide the model's {max(experts)} experts."
        sizes = (settings.batch_rows, *(rows for _, rows in settings.batch_schedule))
        if self.group > 1 and min(sizes) < self.group * self.peers:
            return (
                f"The model balances over groups of {self.group} rows (model.qb_group_rows), and {min(sizes)} rows on "
                f"{self.peers} ranks would cut one. Lower --model.qb-group-rows, or use fewer --ranks."
            )
        if layout.pipeline == 1:
            return None
        if not isinstance(self.model, PipelineModel) or self.model.looped:
            return f"The model ({name}) is not a plain chain of layers, so --layout.pipeline cannot cut it."
        if layout.stages > blocks:
            return f"This pipeline has {layout.stages} stages, and the model only {blocks} layers."
        if len(self.layers) != layout.stages or sum(self.layers) != blocks:
            return f"--layout.layers must be {layout.stages} counts, one for each stage, that add up to {blocks}."
        unit = settings.micro_rows or self.group
        for size in sizes:
            if size % (self.peers * unit) or size < self.peers * unit * layout.stages:
                reason = "--micro-rows" if settings.micro_rows else "the model's balancing group"
                return (
                    f"{size} rows cannot be cut into {layout.stages} or more whole microbatches for each of the "
                    f"{self.peers} rank(s) of a stage{f', in units of {unit} rows ({reason})' if unit > 1 else ''}. "
                    f"That takes --batch-rows {self.peers * unit * layout.stages} or more, in steps of "
                    f"{self.peers * unit}."
                )
        return None

    def flags(self) -> str:
        chosen = {key: value for key, value in vars(self.layout).items() if value != getattr(LayoutSettings, key)}
        words = {key: " ".join(map(str, value)) if key == "layers" else value for key, value in chosen.items()}
        return " ".join([f"--ranks {self.ranks}", *(f"--layout.{key} {value}" for key, value in words.items())])


def make_grid(settings: ShapedSettings, model: Model, ranks: int | None = None) -> Grid:
    """The grid of resolved settings, on `ranks` or else --ranks. One that cannot work is refused."""
    layout, grid = settings.layout, Grid(settings.layout, ranks or settings.ranks, model)
    for key, degree in (("schedule", "pipeline"), ("layers", "pipeline"), ("transport", "expert")):
        if getattr(layout, degree) == 1 and getattr(layout, key) != getattr(LayoutSettings, key):
            raise SettingsError(f"--layout.{key} would have no effect without --layout.{degree}. Give both or neither.")
    if settings.optim.offload and layout.degree > 1:
        raise SettingsError("--optim.offload works only where each rank has the whole model. Give it or --layout.*.")
    if settings.compile and layout.schedule != "1f1b":
        raise SettingsError(f"PyTorch cannot run compiled layers under {layout.schedule}. Leave out --compile.")
    sizes = [("--batch-rows", settings.batch_rows), ("--micro-rows", settings.micro_rows)]
    for flag, rows in (*sizes, *(("--batch-schedule", rows) for _, rows in settings.batch_schedule)):
        if rows is not None and rows % grid.group:
            raise SettingsError(
                f"The model balances over groups of {grid.group} rows (model.qb_group_rows), and {flag} {rows} "
                f"would cut one. Give a multiple of {grid.group}."
            )
    if problem := grid.problem(settings):
        working = (other.flags() for other in _nearest_first(grid) if other.problem(settings) is None)
        raise SettingsError("\n  ".join([f"{problem} The nearest layouts that work:", *itertools.islice(working, 4)]))
    return grid


def _nearest_first(grid: Grid) -> Iterator[Grid]:
    asked, found = grid.layout, {}
    for ranks in {grid.ranks, asked.degree * math.ceil(grid.ranks / asked.degree), max(1, grid.ranks // 2), 1}:
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        for shard, expert, pipeline in itertools.product(divisors, repeat=3):
            for schedule in {asked.schedule, "1f1b"} if pipeline > 1 else {"1f1b"}:
                transport = asked.transport if expert > 1 else LayoutSettings.transport
                layout = LayoutSettings(shard=shard, expert=expert, transport=transport, pipeline=pipeline)
                ratios = (ranks / grid.ranks, shard / asked.shard, expert / asked.expert, pipeline / asked.pipeline)
                distance = sum(abs(math.log(ratio)) for ratio in ratios) + (schedule != asked.schedule) / 2
                order = (round(distance, 6), -layout.degree, ranks, pipeline, expert, schedule)
                found[order] = Grid(replace(layout, schedule=schedule), ranks, grid.model)  # type: ignore[arg-type]
    return (found[order] for order in sorted(found))


def expert_stacks(model: Model) -> set[nn.Parameter]:
    """The routed experts' weights, each [E, out, in]."""
    if model not in _stack_names:  # a plan asks about hundreds of grids
        _stack_names[model] = [name for name, spec in specs(model).items() if spec.role is Role.EXPERT]
    return {stack for stack in map(model.get_parameter, _stack_names[model]) if stack.ndim == 3}


def _parameters(modules: list[nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters()}
