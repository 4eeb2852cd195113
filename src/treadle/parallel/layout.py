"""The layout runs a step's rows through model and objective. This one keeps a whole copy of the model on each rank."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle import collectives
from treadle.batch import Batch
from treadle.data.stream import Rows, Stream
from treadle.models.base import Model
from treadle.models.placing import place
from treadle.models.weights import LazyStateDict, model_tensors
from treadle.objectives.base import Objective
from treadle.ops import device as devices
from treadle.ops.cpu.gradients import Gradients
from treadle.ops.cpu.workers import Workers
from treadle.ops.profiling import profile_range
from treadle.ops.twins import slow
from treadle.optim.optimizer import Optimizer
from treadle.parallel.all_reduce import GradientAllReduce
from treadle.parallel.grid import Grid, make_grid
from treadle.parallel.microbatch import choose_microbatching, state_bytes
from treadle.parallel.recompute import recomputed
from treadle.settings.run import ShapedSettings

Read = Callable[[int, int], Batch]
"""Gives rows [start, stop)."""


@dataclass(frozen=True)
class LocalStep:
    """This rank's part of one step, still on the host."""

    batches: list[Batch]
    counts: dict[str, float]
    """Each term's divisor, over this rank's rows."""
    tokens: int


@dataclass(frozen=True)
class StepTotals:
    """One step, over all ranks."""

    terms: dict[str, float]
    """Already divided by their counts."""
    counts: dict[str, float]
    statistics: dict[str, Tensor]
    tokens: int


class ModelWithLoss(nn.Module):
    """Model and objective as one module, so that a sharded head is whole where the objective uses it."""

    def __init__(self, model: Model, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The objective's terms, or out of training its measures; and the model's statistics."""
        output = self.model(batch)
        apply = self.objective.terms if self.training else self.objective.measure
        with profile_range("loss"):
            return apply(self.model, batch, output), dict(output.statistics)


class Layout:
    peers: collectives.Group = None
    """The ranks that run the same layers on other rows: all of them, outside a pipeline."""

    def __init__(self, settings: ShapedSettings, model: Model, objective: Objective, *, training: bool = True) -> None:
        """Allocates nothing and talks to no other rank, so a launcher can build one just to be refused early."""
        self.settings, self.model, self.objective = settings, model, objective
        self.task = ModelWithLoss(model, objective).train(training)
        self.device = devices.choose(settings.device)
        self.rank, self.ranks = collectives.rank(), collectives.ranks() if dist.is_initialized() else settings.ranks
        self.grid = make_grid(settings, model, self.ranks) if training else Grid(settings.layout, self.ranks, model)
        memory = devices.total_memory(self.device, int(os.environ.get("LOCAL_WORLD_SIZE", settings.ranks)))
        state = state_bytes(model, settings, training, self.device)
        cores = torch.get_num_threads() if training else 1
        self.micro = choose_microbatching(model, settings, self.device, memory, state, cores)

    def place(self, weights: LazyStateDict) -> None:
        """Give the model its memory and its starting values."""
        assert self.ranks == collectives.ranks(), "--ranks is for the launcher, and these ranks have not been started"
        for name, tensor in model_tensors(self.model).items() if self.ranks > 1 else ():
            if not tensor.is_meta and name not in weights:  # born with values, which may differ from rank to rank
                dist.broadcast(tensor.detach(), 0)
        self.narrow([p for p in self.model.parameters() if not p.requires_grad])
        self.allocate(weights)
        self.copies = GradientAllReduce(self.trained())
        self.workers = Workers(self.micro.workers, list(self.trained().values())) if self.micro.workers > 1 else None
        pays = devices.compiling_pays(self.device) and self.settings.layout.schedule == "1f1b"
        for block in self.model.blocks():
            if self.micro.recompute != "none":
                keep_dispatch = self.micro.recompute == "keep-dispatch" and self.settings.layout.expert > 1
                block.forward = partial(recomputed, block.forward, keep_dispatch)
            if pays if self.settings.compile is None else self.settings.compile:
                block.compile()  # in place, so no parameter is renamed

    def allocate(self, weights: LazyStateDict) -> None:
        place(self.model, weights, self.device, self.settings.seed)
        everyone = dist.group.WORLD if self.ranks > 1 else None
        collectives.set_groups(collectives.ProcessGroups(copies=everyone, expert_copies=everyone))

    def narrow(self, parameters: list[nn.Parameter]) -> None:
        """Hold these in the precision that they compute in: they are frozen, or their masters lie elsewhere."""
        for parameter in parameters:
            parameter.data = parameter.data.to(devices.compute_dtype(self.device, self.settings.precision))

    def set_training(self, training: bool) -> None:
        if self.model.training != training or self.task.training != training:  # visiting every module takes time
            self.task.train(training)

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and stored buffers that this rank holds, under the model's names."""
        return {name: tensor for name, tensor in model_tensors(self.model).items() if not tensor.is_meta}

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: t for name, t in self.tensors().items() if isinstance(t, nn.Parameter) and t.requires_grad}

    def cut(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        """This rank's microbatches of `size` rows. A rank that has none still runs one, which counts for nothing."""
        start, stop = self.grid.rows(size, self.rank)
        return self.micro.cut(read, start, stop, indivisible) if stop > start else [self.blank(read, size)]

    def blank(self, read: Read, size: int) -> Batch:
        return read(0, min(size, self.grid.group)).blank()

    def cut_step(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        return self.cut(read, size, indivisible)

    def read(self, stream: Stream, step: int) -> LocalStep:
        """Uses no collective, so it may run ahead in a thread."""
        batches = list(self.cut_step(partial(stream.rows, step), stream.size(step), stream.indivisible))
        counts: dict[str, Any] = {}
        for batch in batches:
            add(counts, self.objective.counts(batch))
        tokens = sum(batch.real_tokens() for batch in batches if batch.real.any())  # not a blank row's context
        return LocalStep([b.pinned() for b in batches] if devices.pins_memory(self.device) else batches, counts, tokens)

    def gradients(self, work: LocalStep, optimizer: Optimizer) -> StepTotals:
        """Leave the gradient of the whole step's loss with the optimizer, on every rank."""
        counts = {name: float(count) for name, count in collectives.add_up(work.counts, self.peers).items()}
        self.set_training(True)
        totals = self.run(
            work.batches, {name: 1 / count if count else 0.0 for name, count in counts.items()}, optimizer
        )
        if self.copies.buckets:
            self.copies.add_up(optimizer.gradients())
        totals = collectives.with_other_stages(collectives.add_up(totals | {"tokens": work.tokens}, self.peers))
        terms = {name: float(totals[f"term/{name}"]) for name in counts}
        statistics = {k.removeprefix("statistic/"): v for k, v in totals.items() if k.startswith("statistic/")}
        return StepTotals(terms, counts, statistics, int(totals["tokens"]))

    def run(self, batches: list[Batch], scales: Mapping[str, float], optimizer: Optimizer) -> dict[str, Any]:
        """Forward and backward over this rank's microbatches. Returns its sums."""
        totals: dict[str, Any] = {}

        def forward(batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            with devices.autocast(self.device, self.settings.precision):
                terms, statistics = self.task(batch.to(self.device))
            return weigh(terms, scales, statistics)

        if self.workers is not None and len(batches) > 1:
            if (parts := self.workers.backward(batches, forward)) is not None:
                for sums in parts:
                    add(totals, sums)
                return totals
            self.workers = None
        gradients, whole = Gradients(), self.settings.layout.degree == 1
        direct = whole and not (devices.is_accelerator(self.device) or self.settings.optim.offload or slow())
        # Sending early needs hooks on the weights, which a gradient that is added directly would pass by.
        early = whole and self.ranks > 1 and not direct and not self.settings.optim.offload
        with gradients.collecting() if direct else nullcontext():
            for number, batch in enumerate(batches, 1):
                loss, sums = forward(batch)
                with self.copies.sending_early() if early and number == len(batches) else nullcontext():
                    loss.backward()
                optimizer.collect()
                add(totals, sums)
        gradients.deliver()
        return totals

    @torch.no_grad()
    def measure(self, rows: Rows, adjust: Callable[[Batch], Batch] = lambda batch: batch) -> dict[str, Tensor]:
        """The objective's measures, added up in float64 over every row once."""
        totals: dict[str, Any] = {}
        self.set_training(False)
        for batch in self.cut(lambda a, b: adjust(rows.take(np.arange(a, b))), len(rows), rows.indivisible):
            with devices.autocast(self.device, self.settings.precision):
                sums = self.measure_batch(batch.to(self.device))
            add(totals, {name: value.cpu().double() for name, value in sums.items()})
        return collectives.with_other_stages(collectives.add_up(totals, self.peers))

    def measure_batch(self, batch: Batch) -> dict[str, Tensor]:
        return self.task(batch)[0]


def make_layout(settings: ShapedSettings, model: Model, objective: Objective) -> Layout:
    """The other layouts are imported on use, as PyTorch's parts for them take seconds to load."""
    if settings.layout.degree == 1 or not dist.is_initialized():  # a launcher needs only the refusals
        return Layout(settings, model, objective)
    if settings.layout.pipeline == 1:
        from treadle.parallel.sharded import Sharded

        return Sharded(settings, model, objective)
    from treadle.parallel.pipeline import Pipelined

    return Pipelined(settings, model, objective)


def weigh(
    terms: Mapping[str, Tensor], scales: Mapping[str, float], statistics: Mapping[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """A microbatch's part of the step's loss, and of its sums."""
    weighed = {f"term/{name}": term * scales[name] for name, term in terms.items()}
    sums = {name: term.detach() for name, term in weighed.items()} | as_sums(statistics)
    return torch.stack(list(weighed.values())).sum(), sums


def as_sums(statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"statistic/{name}": value for name, value in statistics.items()}


def add(totals: dict[str, Any], more: Mapping[str, Any]) -> None:
    for name, value in more.items():
        totals[name] = totals[name] + value if name in totals else value
