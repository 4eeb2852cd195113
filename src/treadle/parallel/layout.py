"""The layout says where tensors live, and which rows a rank runs. This one keeps the whole model on each rank."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from treadle.objectives.model_with_loss import ModelWithLoss
from treadle.objectives.totals import add
from treadle.ops import device as devices
from treadle.ops.cpu.gradients import Gradients
from treadle.ops.cpu.workers import Forward, Workers
from treadle.ops.twins import slow
from treadle.optim.optimizer import Optimizer
from treadle.parallel.all_reduce import GradientAllReduce
from treadle.parallel.grid import Grid
from treadle.parallel.microbatch import Read, choose_microbatching, state_bytes
from treadle.parallel.recompute import recomputed
from treadle.parallel.refusals import make_grid
from treadle.settings.run import ShapedSettings


class Layout:
    pipelined = False
    peers: collectives.Group = None
    """The ranks that run the same layers on other rows: all of them, outside a pipeline."""

    def __init__(self, settings: ShapedSettings, model: Model, objective: Objective, *, training: bool = True) -> None:
        """Allocates nothing and talks to no other rank, so a launcher can build one just to be refused early."""
        self.settings = settings
        self.model = model
        self.objective = objective
        self.model_with_loss = ModelWithLoss(model, objective).train(training)
        self.device = devices.choose(settings.device)
        self.rank = collectives.rank()
        self.ranks = collectives.ranks() if dist.is_initialized() else settings.ranks
        self.grid = make_grid(settings, model, self.ranks) if training else Grid(settings.layout, self.ranks, model)

        ranks_on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", settings.ranks))
        memory = devices.total_memory(self.device, ranks_on_this_machine)
        state = state_bytes(model, settings, training, self.device)
        cores = torch.get_num_threads() if training else 1
        self.micro = choose_microbatching(model, settings, self.device, memory, state, cores)
        self.workers: Workers | None = None

    # Giving the model its memory.

    def place(self, weights: LazyStateDict) -> None:
        """Give the model its memory and its starting values."""
        assert self.ranks == collectives.ranks(), "--ranks is for the launcher, and these ranks have not been started"
        if self.ranks > 1:
            for name, tensor in model_tensors(self.model).items():
                if not tensor.is_meta and name not in weights:  # born with values, which may differ from rank to rank
                    dist.broadcast(tensor.detach(), 0)
        self.cast_down([parameter for parameter in self.model.parameters() if not parameter.requires_grad])
        self.allocate(weights)
        self.all_reduce = GradientAllReduce(self.trained())
        if self.micro.workers > 1:
            self.workers = Workers(self.micro.workers, list(self.trained().values()))
        for block in self.model.blocks():
            if self.micro.recompute != "none":
                keep_dispatch = self.micro.recompute == "keep-dispatch" and self.settings.layout.expert > 1
                block.forward = partial(recomputed, block.forward, keep_dispatch)
            if self._compiles():
                block.compile()  # in place, so no parameter is renamed

    def _compiles(self) -> bool:
        if self.settings.compile is not None:
            return self.settings.compile
        return devices.compiling_pays(self.device) and self.settings.layout.schedule == "1f1b"

    def allocate(self, weights: LazyStateDict) -> None:
        place(self.model, weights, self.device, self.settings.seed)
        everyone = dist.group.WORLD if self.ranks > 1 else None
        collectives.set_groups(collectives.ProcessGroups(copies=everyone, expert_copies=everyone))

    def cast_down(self, parameters: list[nn.Parameter]) -> None:
        """Hold these in the precision that they compute in: they are frozen, or their masters lie elsewhere."""
        for parameter in parameters:
            parameter.data = parameter.data.to(devices.compute_dtype(self.device, self.settings.precision))

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and stored buffers that this rank holds, under the model's names."""
        return {name: tensor for name, tensor in model_tensors(self.model).items() if not tensor.is_meta}

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: t for name, t in self.tensors().items() if isinstance(t, nn.Parameter) and t.requires_grad}

    # Sharing out the rows.

    def microbatches(self, stream: Stream, step: int) -> list[Batch]:
        """This rank's part of a step. It uses no collective, so it may run ahead in a thread."""
        batches = self.cut_step(partial(stream.rows, step), stream.size(step), stream.indivisible)
        if devices.pins_memory(self.device):
            return [batch.pinned() for batch in batches]
        return list(batches)

    def cut_step(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        return self.cut(read, size, indivisible)

    def cut(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        """This rank's microbatches of `size` rows. A rank that has none still runs one, which counts for nothing."""
        start, stop = self.grid.rows(size, self.rank)
        if start == stop:
            return [self.blank(read, size)]
        return self.micro.cut(read, start, stop, indivisible)

    def blank(self, read: Read, size: int) -> Batch:
        return read(0, min(size, self.grid.group)).blank()

    # What a step calls.

    def set_training(self, training: bool) -> None:
        unchanged = self.model.training == training and self.model_with_loss.training == training
        if not unchanged:  # visiting every module takes time
            self.model_with_loss.train(training)

    def sum_counts(self, counts: Mapping[str, float]) -> dict[str, float]:
        return {name: float(count) for name, count in collectives.add_up(counts, self.peers).items()}

    def sum_gradients(self, optimizer: Optimizer) -> None:
        if self.all_reduce.buckets:
            self.all_reduce.add_up(optimizer.gradients())

    def sum_over_ranks(self, sums: Mapping[str, Any]) -> dict[str, Tensor]:
        return collectives.with_other_stages(collectives.add_up(sums, self.peers))

    def run_pipeline(self, batches: list[Batch], scales: Mapping[str, float], optimizer: Optimizer) -> dict[str, Any]:
        """The forward and backward passes in the order of a pipeline's schedule."""
        raise NotImplementedError

    def run_on_workers(self, batches: list[Batch], forward: Forward[dict[str, Tensor]]) -> dict[str, Any] | None:
        """The forward and backward passes side by side on a CPU's cores. None if they must run in turn."""
        if self.workers is None or len(batches) == 1:
            return None
        parts = self.workers.backward(batches, forward)
        if parts is None:  # the model draws random numbers, and will do so in every step
            self.workers = None
            return None
        sums: dict[str, Any] = {}
        for part in parts:
            add(sums, part)
        return sums

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around all of a step's backward passes. On a CPU, operators add straight into the gradients' sums."""
        gradients = Gradients()
        with gradients.collecting() if self._adds_directly() else nullcontext():
            yield
        gradients.deliver()

    def overlapping_all_reduce(self, last: bool) -> AbstractContextManager[None]:
        """Around one backward pass. During the last, each gradient leaves as soon as it is complete."""
        # That needs hooks on the weights, which a gradient that is added directly would pass by.
        if last and self.ranks > 1 and self._whole_on_device() and not self._adds_directly():
            return self.all_reduce.sending_early()
        return nullcontext()

    def _whole_on_device(self) -> bool:
        return self.settings.layout.degree == 1 and not self.settings.optim.offload

    def _adds_directly(self) -> bool:
        return self._whole_on_device() and not devices.is_accelerator(self.device) and not slow()

    # Evaluating.

    @torch.no_grad()
    def measure(self, rows: Rows, adjust: Callable[[Batch], Batch] = lambda batch: batch) -> dict[str, Tensor]:
        """The objective's measures, added up in float64 over every row once."""

        def read(start: int, stop: int) -> Batch:
            return adjust(rows.take(np.arange(start, stop)))

        totals: dict[str, Any] = {}
        self.set_training(False)
        for batch in self.cut(read, len(rows), rows.indivisible):
            with devices.autocast(self.device, self.settings.precision):
                sums = self.measure_batch(batch.to(self.device))
            add(totals, {name: value.cpu().double() for name, value in sums.items()})
        return self.sum_over_ranks(totals)

    def measure_batch(self, batch: Batch) -> dict[str, Tensor]:
        measures, _ = self.model_with_loss(batch)
        return measures
