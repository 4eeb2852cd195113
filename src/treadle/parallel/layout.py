"""The layout says where tensors live, and which rows a rank runs. This one keeps the whole model on each rank."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle import collectives
from treadle.batch import Batch
from treadle.data.repacking import repacked
from treadle.data.stream import Rows, Stream
from treadle.models.base import Model
from treadle.models.placing import place
from treadle.models.precision import cast_down, matrices
from treadle.models.weights import LazyStateDict, model_tensors
from treadle.objectives.base import Objective
from treadle.objectives.model_with_loss import ModelWithLoss
from treadle.objectives.totals import LARGEST, add
from treadle.ops import device as devices
from treadle.ops.cpu.allocator import return_freed_memory
from treadle.ops.cpu.workers import Forward, Workers
from treadle.optim.optimizer import Optimizer
from treadle.parallel.all_reduce import GradientAllReduce
from treadle.parallel.execution import Execution
from treadle.parallel.grid import Grid
from treadle.parallel.memory import check_step_fits, frozen_bytes, state_bytes, with_offloading_decided
from treadle.parallel.microbatch import Read, choose_microbatching, is_stateless
from treadle.parallel.refusals import make_grid
from treadle.settings.run import ShapedSettings

T = TypeVar("T")


class Layout:
    pipelined = False
    peers: collectives.Group = None
    """The ranks that run the same layers on other rows: all of them, outside a pipeline."""

    def __init__(
        self,
        settings: ShapedSettings,
        model: Model,
        objective: Objective,
        *,
        training: bool = True,
        frozen: Sequence[Model] = (),
        unsharded: Sequence[Model] = (),
    ) -> None:
        """Allocates nothing and talks to no other rank, so a launcher can build one just to be refused early."""
        self.model = model
        self.objective = objective
        self.training = training
        self.model_with_loss = ModelWithLoss(model, objective).train(training)
        self.device = devices.find(settings.device, settings.ranks)
        self.rank = collectives.rank()
        self.ranks = collectives.ranks() if dist.is_initialized() else settings.ranks
        self.grid = make_grid(settings, model, self.ranks) if training else Grid(settings.layout, self.ranks, model)

        ranks_on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", settings.ranks))
        memory = devices.total_memory(self.device, ranks_on_this_machine)
        settings = with_offloading_decided(model, settings, self.device, memory)
        self.settings = settings
        state = state_bytes(model, settings, training, self.device) + frozen_bytes(frozen, settings, self.device)
        state += frozen_bytes(unsharded, settings, self.device, sharded=False)
        cores = torch.get_num_threads() if training and is_stateless(objective) else 1
        self.micro = choose_microbatching(model, settings, self.device, memory, state, cores)
        if training:
            check_step_fits(settings, self.ranks, ranks_on_this_machine)
        self._spare_bytes = memory - state
        self.workers: Workers | None = None
        self.execution = Execution(settings, model, self.device, self.ranks, training)

    # Giving the model its memory.

    def connect(self) -> None:
        """Take the device, and find the other ranks. It comes before any model is placed."""
        assert self.ranks == collectives.ranks(), "--ranks is for the launcher, and these ranks have not been started"
        devices.choose(self.settings.device, self.settings.precision)
        if self.model.quantized_layers:
            return_freed_memory()
        self.execution.prove_kernels()
        self.form_groups()

    def form_groups(self) -> None:
        everyone = dist.group.WORLD if self.ranks > 1 else None
        collectives.set_groups(collectives.ProcessGroups(copies=everyone, expert_copies=everyone))

    def place(self, weights: LazyStateDict, shapes_vary: bool = False) -> None:
        """Give the model its memory and its starting values. `shapes_vary` if the job packs each step anew."""
        if self.ranks > 1:
            for name, tensor in model_tensors(self.model).items():
                if not tensor.is_meta and name not in weights:  # born with values, which may differ from rank to rank
                    dist.broadcast(tensor.detach(), 0)
        self.execution.cast_down(parameter for parameter in self.model.parameters() if not parameter.requires_grad)
        with self.execution.explaining_memory():
            self.allocate(weights)
        self.all_reduce = GradientAllReduce(self.trained())
        if self.micro.workers > 1:
            self.workers = Workers(self.micro.workers, list(self.trained().values()))
        one_shape = self.settings.layout.pipeline == 1 and not self.settings.batch_schedule and not shapes_vary
        self.micro = replace(self.micro, fill=self.execution.kernels.compile and one_shape)
        self.execution.prepare(self.micro, shapes_vary)

    def allocate(self, weights: LazyStateDict) -> None:
        place(self.model, weights, self.device, self.settings.seed)

    def place_frozen(self, model: Model, weights: LazyStateDict) -> None:
        """Give memory to a model that is only run. The layout does not hold on to it, so its owner can free it."""
        model.requires_grad_(False).eval()
        self.execution.admit(model)
        if self.execution.on_accelerator:
            cast_down(matrices(model), self.execution.kernels.dtype)
        with self.execution.explaining_memory():
            self.allocate_frozen(model, weights)

    def allocate_frozen(self, model: Model, weights: LazyStateDict) -> None:
        place(model, weights, self.device, self.settings.seed)

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and stored buffers that this rank holds, under the model's names."""
        return {name: tensor for name, tensor in model_tensors(self.model).items() if not tensor.is_meta}

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: t for name, t in self.tensors().items() if isinstance(t, nn.Parameter) and t.requires_grad}

    # Sharing out the rows.

    def microbatches(self, stream: Stream, step: int) -> list[Batch]:
        """This rank's part of a step. It uses no collective, so it may run ahead in a thread."""
        return self._pinned(self.cut_step(partial(stream.rows, step), stream.size(step), stream.indivisible))

    def repack(self, batches: Sequence[Batch]) -> list[Batch]:
        """For `Job.prepare`: this rank's documents, however many, packed into microbatches. All ranks call it.

        No group may be longer than --seq-len. A rank that has nothing to train on gives a blank batch.
        """
        rows = repacked(batches, self.settings.seq_len)
        own = list(self.micro.cut(lambda start, stop: rows[start:stop], 0, len(rows), indivisible=False))
        return self._pinned(self.in_step_with_peers(own))

    def in_step_with_peers(self, batches: list[Batch]) -> list[Batch]:
        """Adds blank microbatches, in a layout whose ranks must all run equally many."""
        return batches

    def _pinned(self, batches: Iterable[Batch]) -> list[Batch]:
        if devices.pins_memory(self.device):
            devices.enter(self.device)
            return [batch.pinned() for batch in batches]
        return list(batches)

    def cut_step(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        """`cut` for a training step, which a pipeline cuts differently from an evaluation."""
        return self.cut(read, size, indivisible)

    def cut(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        """This rank's microbatches of `size` rows. A rank that has none still runs one, which counts for nothing."""
        start, stop = self.grid.rows(size, self.rank)
        if start == stop:
            return [self.blank(read, size, indivisible)]
        return self.micro.cut(read, start, stop, indivisible)

    def blank(self, read: Read, size: int, indivisible: bool = False) -> Batch:
        """A microbatch that counts for nothing."""
        batch = read(0, min(size, self.grid.group)).blank()
        if self.micro.fill and not indivisible:
            return batch.filled_up(self.micro.rows)
        return batch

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
        """Entries whose names begin with LARGEST give their maximum instead."""
        totals = collectives.add_up(sums, self.peers)
        largest = {name: float(value) for name, value in sums.items() if name.startswith(LARGEST)}
        if largest:
            by_rank = collectives.gather(largest, self.peers)
            totals |= {name: torch.tensor([own[name] for own in by_rank]).max() for name in largest}
        return collectives.with_other_stages(totals)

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

    def overlapping_all_reduce(self, last: bool) -> AbstractContextManager[None]:
        """Around one backward pass. During the last, each gradient leaves as soon as it is complete."""
        whole_on_device = self.settings.layout.degree == 1 and not self.settings.optim.offload
        if last and self.ranks > 1 and whole_on_device:
            return self.all_reduce.sending_early()
        return nullcontext()

    # Evaluating.

    @torch.no_grad()
    def measure(self, rows: Rows, adjust: Callable[[Batch], Batch] = lambda batch: batch) -> dict[str, Tensor]:
        """The objective's measures, added up in float64 over every row once."""

        def read(start: int, stop: int) -> Batch:
            return adjust(rows.take(np.arange(start, stop)))

        totals: dict[str, Any] = {}
        self.set_training(False)
        with self.execution.passes(evaluating=True):
            for batch in self.cut(read, len(rows), rows.indivisible):
                with self.execution.autocast():
                    sums = self.measure_batch(batch.to(self.device))
                add(totals, {name: value.cpu().double() for name, value in sums.items()})
        return self.sum_over_ranks(totals)

    @torch.no_grad()
    def apply(self, function: Callable[[Batch], T], batches: Iterable[Batch], evaluating: bool = False) -> list[T]:
        """`function` of each microbatch, on the device and without gradients. It may run any model that is placed.

        The precision is training's, or else evaluation's. The batches come from `cut` or `repack`, so that sharded
        ranks run equally many.
        """
        results = []
        self.set_training(False)
        with self.execution.passes(evaluating=evaluating):
            for batch in batches:
                with self.execution.autocast():
                    results.append(self.model_with_loss(batch.to(self.device), function))
        return results

    @contextmanager
    def inference(self) -> Iterator[Model]:
        """The whole model with its current weights, to generate with. It changes nothing that training depends on.

        All ranks enter together. Inside, each may run the model as often as it likes, without waiting for the others.
        """
        self.set_training(False)
        passes = self.execution.passes(evaluating=True, compile=False)  # the shapes change with every token
        with torch.no_grad(), passes, self.execution.autocast(), self.whole_model() as model:
            yield model

    def whole_model(self) -> AbstractContextManager[Model]:
        return nullcontext(self.model)

    def inference_memory(self) -> int:
        """The bytes that are spare inside `inference`, from which a generator sizes its batch."""
        return self._spare_bytes

    def measure_batch(self, batch: Batch) -> dict[str, Tensor]:
        measures, _ = self.model_with_loss(batch)
        return measures
