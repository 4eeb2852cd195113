"""Refusing a layout that cannot work, with the nearest ones that can. It needs no process group."""

import itertools
import math
from dataclasses import replace

from treadle.errors import SettingsError
from treadle.job import Job
from treadle.models.base import Model, PipelineModel
from treadle.parallel.grid import Grid, expert_stacks
from treadle.settings.layout import LayoutSettings
from treadle.settings.run import ShapedSettings

SUGGESTIONS = 4


def make_grid(settings: ShapedSettings, model: Model, ranks: int | None = None) -> Grid:
    """The grid of these settings, on `ranks` or else --ranks."""
    grid = Grid(settings.layout, ranks or settings.ranks, model)
    _check_flags(settings)
    _check_recomputed_blocks(settings, len(model.blocks()))
    _check_row_groups(settings, grid.group)
    problem = find_problem(grid, settings)
    if problem is None:
        return grid
    working = (other.flags() for other in _nearest_first(grid) if find_problem(other, settings) is None)
    lines = [f"{problem} The nearest layouts that work:", *itertools.islice(working, SUGGESTIONS)]
    raise SettingsError("\n  ".join(lines))


def refuse_pipeline(job: Job, settings: ShapedSettings) -> None:
    """A schedule has no place for passes outside the step's own, nor for a second model."""
    if settings.layout.pipeline > 1 and (job.prepare is not None or job.frozen):
        raise SettingsError(
            f"{settings.recipe or 'This job'} cannot run in a pipeline. "
            f"Give --layout.shard {settings.layout.pipeline} in place of --layout.pipeline."
        )


def _check_flags(settings: ShapedSettings) -> None:
    layout = settings.layout
    for key, degree in (("schedule", "pipeline"), ("layers", "pipeline"), ("transport", "expert")):
        if getattr(layout, degree) == 1 and getattr(layout, key) != getattr(LayoutSettings, key):
            raise SettingsError(f"--layout.{key} would have no effect without --layout.{degree}. Give both or neither.")
    if settings.optim.offload and layout.degree > 1:
        raise SettingsError("--optim.offload works only where each rank has the whole model. Give it or --layout.*.")
    if settings.compile and layout.schedule != "1f1b":
        raise SettingsError(f"PyTorch cannot run compiled layers under {layout.schedule}. Leave out --compile.")


def _check_recomputed_blocks(settings: ShapedSettings, blocks: int) -> None:
    if settings.recompute_blocks is None:
        return
    if settings.recompute == "none":
        raise SettingsError("--recompute-blocks would have no effect with --recompute none. Leave one of them out.")
    if settings.recompute_blocks > blocks:
        raise SettingsError(f"--recompute-blocks is {settings.recompute_blocks}, and the model has {blocks}. Lower it.")


def _check_row_groups(settings: ShapedSettings, group: int) -> None:
    sizes = [("--batch-rows", settings.batch_rows), ("--micro-rows", settings.micro_rows)]
    sizes += [("--batch-schedule", rows) for _, rows in settings.batch_schedule]
    for flag, rows in sizes:
        if rows is not None and rows % group:
            raise SettingsError(
                f"The model balances over groups of {group} sequences (model.qb_group_rows), and {flag} {rows} "
                f"would cut one. Give a multiple of {group}."
            )


def find_problem(grid: Grid, settings: ShapedSettings) -> str | None:
    """Why this grid cannot run these settings, if it cannot."""
    layout = grid.layout
    name = type(grid.model).__name__
    if grid.ranks % layout.degree:
        return f"This layout takes {layout.degree} ranks or a multiple of that, and the run has {grid.ranks}."
    if layout.shard > 1 and not grid.model.blocks():
        return f"The model ({name}) lists no blocks, so --layout.shard has nothing to gather one at a time."
    if layout.expert > 1:
        experts = {len(stack) for stack in expert_stacks(grid.model)}
        if not experts:
            return f"The model ({name}) has no routed experts for --layout.expert to share out."
        if any(count % layout.expert for count in experts):
            return f"--layout.expert {layout.expert} does not divide the model's {max(experts)} experts."
    smallest = min(_batch_sizes(settings))
    if grid.group > 1 and smallest < grid.group * grid.peers:
        return (
            f"The model balances over groups of {grid.group} sequences (model.qb_group_rows), and {smallest} on "
            f"{grid.peers} ranks would cut one. Lower --model.qb-group-rows, or use fewer --ranks."
        )
    if layout.pipeline > 1:
        return _stages_problem(grid) or _microbatches_problem(grid, settings)
    return None


def _stages_problem(grid: Grid) -> str | None:
    model, stages = grid.model, grid.layout.stages
    blocks = len(model.blocks())
    if not isinstance(model, PipelineModel) or model.looped:
        return f"The model ({type(model).__name__}) is not a plain chain of layers, so --layout.pipeline cannot cut it."
    if _overrides_forward(model):
        return (
            f"The model ({type(model).__name__}) has a forward of its own, which --layout.pipeline would not run. "
            "Move that code into enter, leave or a block."
        )
    if stages > blocks:
        return f"This pipeline has {stages} stages, and the model only {blocks} layers."
    if len(grid.layers) != stages or sum(grid.layers) != blocks:
        return f"--layout.layers must be {stages} counts, one for each stage, that add up to {blocks}."
    return None


def _overrides_forward(model: PipelineModel) -> bool:
    """treadle's own models override it only for a faster way to the same result."""
    own_module = getattr(model.forward, "__module__", "")
    return not own_module.startswith("treadle.models.") or bool(model._forward_hooks or model._forward_pre_hooks)


def _microbatches_problem(grid: Grid, settings: ShapedSettings) -> str | None:
    stages = grid.layout.stages
    unit = settings.micro_rows or grid.group
    multiple = grid.peers * unit
    units = ""
    if unit > 1:
        reason = "--micro-rows" if settings.micro_rows else "the model's balancing group"
        units = f", in units of {unit} sequences ({reason})"
    for size in _batch_sizes(settings):
        if size % multiple or size < multiple * stages:
            return (
                f"{size} sequences cannot be cut into {stages} or more whole microbatches for each of the "
                f"{grid.peers} rank(s) of a stage{units}. "
                f"That takes --batch-rows {multiple * stages} or more, in steps of {multiple}."
            )
    return None


def _batch_sizes(settings: ShapedSettings) -> list[int]:
    return [settings.batch_rows, *(rows for _, rows in settings.batch_schedule)]


def _nearest_first(grid: Grid) -> list[Grid]:
    asked = grid.layout
    rounded_up = asked.degree * math.ceil(grid.ranks / asked.degree)
    others = []
    for ranks in {grid.ranks, rounded_up, max(1, grid.ranks // 2), 1}:
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        for shard, expert, pipeline in itertools.product(divisors, repeat=3):
            layout = LayoutSettings(shard=shard, expert=expert, pipeline=pipeline)
            if expert > 1:
                layout = replace(layout, transport=asked.transport)
            others.append(Grid(layout, ranks, grid.model))
            if pipeline > 1 and asked.schedule != layout.schedule:
                others.append(Grid(replace(layout, schedule=asked.schedule), ranks, grid.model))

    def order(other: Grid) -> tuple[float, int, int, int, int, str]:
        layout = other.layout  # all but the distance only break ties
        return _distance(grid, other), -layout.degree, other.ranks, layout.pipeline, layout.expert, layout.schedule

    return sorted(others, key=order)


def _distance(asked: Grid, other: Grid) -> float:
    distance = abs(math.log(other.ranks / asked.ranks))
    for degree in ("shard", "expert", "pipeline"):
        distance += abs(math.log(getattr(other.layout, degree) / getattr(asked.layout, degree)))
    if other.layout.schedule != asked.layout.schedule:
        distance += 0.5
    return round(distance, 6)
