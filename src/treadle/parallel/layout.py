"""The layout runs a step's rows through model and objective. This one keeps a whole copy of the model on each rank."""

import os
from collections.abc import Callable, Mapping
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
from treadle.errors import SettingsError
from treadle.models.base import Model
from treadle.models.placing import place
from treadle.models.weights import Weights, model_tensors
from treadle.objectives.base import Objective
from treadle.ops import device as devices
from treadle.ops.ranges import named
from treadle.optim.optimizer import Optimizer
from treadle.parallel.microbatch import choose_microbatching, state_bytes
from treadle.settings.run import Settings


@dataclass(frozen=True)
class Work:
    """This rank's part of one step, still on the host."""

    batches: list[Batch]
    counts: dict[str, float]
    """Each term's divisor, over this rank's rows."""
    tokens: int


@dataclass(frozen=True)
class Sums:
    """One step, over all ranks."""

    terms: dict[str, float]
    """Already divided by their counts."""
    counts: dict[str, float]
    statistics: dict[str, Tensor]
    tokens: int


class Task(nn.Module):
    """Model and objective as one module, so that a sharded head is whole where the objective uses it."""

    def __init__(self, model: Model, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The objective's terms, or out of training its measures; and the model's statistics."""
        output = self.model(batch)
        apply = self.objective.terms if self.training else self.objective.measure
        with named("loss"):
            return apply(self.model, batch, output), dict(output.statistics)


class Layout:
    def __init__(self, settings: Settings, model: Model, objective: Objective, *, training: bool = True) -> None:
        """Allocates nothing and talks to no other rank, so a launcher can build one just to be refused early."""
        self.settings, self.model, self.objective = settings, model, objective
        self.task = Task(model, objective)
        self.device = devices.choose(settings.device)
        self.rank, self.ranks = collectives.rank(), max(collectives.ranks(), settings.ranks)
        memory = devices.total_memory(self.device, int(os.environ.get("LOCAL_WORLD_SIZE", settings.ranks)))
        self.micro = choose_microbatching(model, settings, self.device, memory, state_bytes(model, settings, training))
        if training:
            self.check()

    def check(self) -> None:
        s, group = self.settings, self.model.row_group or 1
        for rows in (s.batch_rows or 1, *(rows for _, rows in s.batch_schedule)):
            cuts = [self.share(rows, rank)[1] for rank in range(self.ranks)]
            if any(cut % group for cut in (*cuts, self.micro.rows)):
                options = [n for n in range(1, rows // group + 1) if rows % (n * group) == 0]
                raise SettingsError(
                    f"The model balances over groups of {group} rows (model.qb_group_rows), and {rows} rows on "
                    f"{self.ranks} ranks in microbatches of {self.micro.rows} would cut one. "
                    f"Choose --ranks from {options}, and --micro-rows as a multiple of {group}."
                )

    def place(self, weights: Weights) -> None:
        """Give the model its memory and its starting values."""
        born_with_values = [t for name, t in model_tensors(self.model).items() if not t.is_meta and name not in weights]
        place(self.model, weights, self.device, self.settings.seed)
        for tensor in born_with_values if self.ranks > 1 else ():
            dist.broadcast(tensor.detach(), 0)
        self.narrow([p for p in self.model.parameters() if not p.requires_grad])
        for block in self.model.blocks():
            if self.micro.recompute != "none":
                block.forward = partial(_recomputed, block.forward)
            if devices.compiling_pays(self.device) if self.settings.compile is None else self.settings.compile:
                block.compile()  # in place, so no parameter is renamed

    def narrow(self, parameters: list[nn.Parameter]) -> None:
        """Hold these in the precision that they compute in: they are frozen, or their masters lie elsewhere."""
        for parameter in parameters:
            parameter.data = parameter.data.to(devices.compute_dtype(self.device, self.settings.precision))

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and stored buffers that this rank holds, under the model's names."""
        return model_tensors(self.model)

    def share(self, rows: int, rank: int) -> tuple[int, int]:
        """Ranks take consecutive rows; the first take one more where they do not divide."""
        each, extra = divmod(rows, self.ranks)
        return rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra)

    def read(self, stream: Stream, step: int) -> Work:
        """Uses no collective, so it may run ahead in a thread."""
        read = partial(stream.rows, step)
        batches = list(self.micro.cut(read, *self.share(stream.size(step), self.rank), stream.indivisible))
        tokens = sum(batch.real_tokens() for batch in batches)
        batches = batches or [read(0, self.model.row_group or 1).blank()]
        counts: dict[str, Any] = {}
        for batch in batches:
            _add(counts, self.objective.counts(batch))
        return Work([b.pinned() for b in batches] if devices.pins_memory(self.device) else batches, counts, tokens)

    def gradients(self, work: Work, optimizer: Optimizer) -> Sums:
        """Leave the gradient of the whole step's loss with the optimizer, on every rank."""
        counts = {name: float(count) for name, count in collectives.add_up(work.counts).items()}
        scales = {name: 1 / count if count else 0.0 for name, count in counts.items()}
        totals: dict[str, Any] = {"tokens": work.tokens}
        self.task.train()
        for batch in work.batches:
            with devices.autocast(self.device, self.settings.precision):
                terms, statistics = self.task(batch.to(self.device))
            terms = {name: term * scales[name] for name, term in terms.items()}
            torch.stack(list(terms.values())).sum().backward()
            optimizer.collect()
            _add(totals, {f"term/{name}": term.detach() for name, term in terms.items()})
            _add(totals, {f"statistic/{name}": value for name, value in statistics.items()})
        if self.ranks > 1:
            for pending in [dist.all_reduce(grad, async_op=True) for grad in optimizer.gradients().values()]:
                pending.wait()
        totals = collectives.add_up(totals)
        terms_done = {name: float(totals[f"term/{name}"]) for name in counts}
        statistics = {k.removeprefix("statistic/"): v for k, v in totals.items() if k.startswith("statistic/")}
        return Sums(terms_done, counts, statistics, int(totals["tokens"]))

    @torch.no_grad()
    def measure(self, rows: Rows, adjust: Callable[[Batch], Batch] = lambda batch: batch) -> dict[str, Tensor]:
        """The objective's measures, added up in float64 over every row once."""

        def read(start: int, stop: int) -> Batch:
            return adjust(rows.take(np.arange(start, stop)))

        start, stop = self.share(len(rows), self.rank)
        batches = self.micro.cut(read, start, stop, rows.indivisible) if stop > start else [read(0, 1).blank()]
        totals: dict[str, Any] = {}
        self.task.eval()
        for batch in batches:
            with devices.autocast(self.device, self.settings.precision):
                sums, _ = self.task(batch.to(self.device))
            _add(totals, {name: value.cpu().double() for name, value in sums.items()})
        return collectives.add_up(totals)


def make_layout(settings: Settings, model: Model, objective: Objective) -> Layout:
    degrees = settings.layout
    if degrees.shard * degrees.expert * degrees.pipeline > 1:
        raise SettingsError("Only data parallelism is available. Leave out --layout.*.")
    return Layout(settings, model, objective)


def _add(totals: dict[str, Any], more: Mapping[str, Any]) -> None:
    for name, value in more.items():
        totals[name] = totals[name] + value if name in totals else value


def _recomputed(forward: Callable, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
