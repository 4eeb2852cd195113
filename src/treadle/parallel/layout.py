"""The layout says where tensors live, and which rows a rank runs. This one keeps the whole model on each rank."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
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
from treadle.models.precision import StepCasts, cast_down, matrices
from treadle.models.shapes import kernel_shapes
from treadle.models.weights import LazyStateDict, model_tensors
from treadle.objectives.base import Objective
from treadle.objectives.model_with_loss import ModelWithLoss
from treadle.objectives.totals import add
from treadle.ops import device as devices
from treadle.ops import kernels
from treadle.ops.cpu.gradients import Gradients
from treadle.ops.cpu.workers import Forward, Workers
from treadle.ops.trials import proven
from treadle.ops.twins import slow
from treadle.optim.optimizer import Optimizer
from treadle.parallel.all_reduce import GradientAllReduce
from treadle.parallel.blocks import wrap_blocks
from treadle.parallel.grid import Grid
from treadle.parallel.microbatch import Read, choose_microbatching, equal_rows, state_bytes
from treadle.parallel.refusals import make_grid
from treadle.settings.run import ShapedSettings

MEMORY_ADVICE = (
    "Lower --micro-rows or --seq-len, or add --recompute all. If the weights themselves are too large, "
    "use --layout.shard, --optim.offload or an adapter (--adapter.rank)."
)


class Layout:
    pipelined = False
    peers: collectives.Group = None
    """The ranks that run the same layers on other rows: all of them, outside a pipeline."""

    def __init__(self, settings: ShapedSettings, model: Model, objective: Objective, *, training: bool = True) -> None:
        """Allocates nothing and talks to no other rank, so a launcher can build one just to be refused early."""
        self.settings = settings
        self.model = model
        self.objective = objective
        self.trains = training
        self._measuring = False
        self.model_with_loss = ModelWithLoss(model, objective).train(training)
        self.device = devices.find(settings.device, settings.ranks)
        devices.check_precision(self.device, settings.precision)
        self.rank = collectives.rank()
        self.ranks = collectives.ranks() if dist.is_initialized() else settings.ranks
        self.grid = make_grid(settings, model, self.ranks) if training else Grid(settings.layout, self.ranks, model)

        ranks_on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", settings.ranks))
        memory = devices.total_memory(self.device, ranks_on_this_machine)
        state = state_bytes(model, settings, training, self.device)
        cores = torch.get_num_threads() if training else 1
        self.micro = choose_microbatching(model, settings, self.device, memory, state, cores)
        self._spare_bytes = memory - state
        self.workers: Workers | None = None
        self.casts: StepCasts | None = None
        self.shapes = kernel_shapes(model, settings.seq_len, settings.layout.expert)
        self.kernels = self._choose_kernels()

    def _choose_kernels(self) -> kernels.Kernels:
        settings = self.settings
        flops = 0.0
        if settings.layout.schedule == "1f1b":  # the other schedules cannot run compiled blocks
            tokens = (settings.steps or 0) * settings.batch_rows * settings.seq_len
            flops = 3 * self.model.flops(settings.seq_len).nominal * tokens / self.ranks
        dtype = devices.compute_dtype(self.device, settings.precision)
        return kernels.choose_kernels(
            self.device,
            dtype,
            self.shapes,
            attention=settings.attention,
            compile=settings.compile,
            flops=flops,
        )

    def record(self) -> dict[str, Any]:
        """How the steps run, for record.json."""
        recomputed = round(self.micro.recomputed_share * len(self.model.blocks()))
        return self.kernels.record(self.shapes) | {"micro_rows": self.micro.rows, "recomputed_blocks": recomputed}

    # Giving the model its memory.

    def place(self, weights: LazyStateDict) -> None:
        """Give the model its memory and its starting values."""
        assert self.ranks == collectives.ranks(), "--ranks is for the launcher, and these ranks have not been started"
        devices.choose(self.settings.device)
        accelerator = devices.is_accelerator(self.device)
        if accelerator:
            self.kernels = proven(self.kernels, self.shapes, self.device, all_ranks=self.ranks > 1)
        if self.ranks > 1:
            for name, tensor in model_tensors(self.model).items():
                if not tensor.is_meta and name not in weights:  # born with values, which may differ from rank to rank
                    dist.broadcast(tensor.detach(), 0)
        self.cast_down([parameter for parameter in self.model.parameters() if not parameter.requires_grad])
        with devices.explaining_memory(MEMORY_ADVICE):
            self.allocate(weights)
        self.all_reduce = GradientAllReduce(self.trained())
        if self.micro.workers > 1:
            self.workers = Workers(self.micro.workers, list(self.trained().values()))
        layout = self.settings.layout
        # FSDP casts as it gathers, and a schedule that splits the backward pass must see the weights themselves.
        may_cast = layout.shard == 1 and layout.schedule == "1f1b"
        if accelerator and may_cast and self.kernels.dtype != torch.float32:
            self.casts = StepCasts(self.model, self.kernels.dtype)
        one_batch_size = layout.pipeline == 1 and not self.settings.batch_schedule
        self.micro = replace(self.micro, fill=self.kernels.compile and one_batch_size)
        self._forwards = [block.forward for block in self.model.blocks()]
        self._wrap_blocks()

    def _wrap_blocks(self) -> None:
        spread = self.settings.layout.expert > 1
        wrap_blocks(self.model.blocks(), self._forwards, self.micro, compile=self.kernels.compile, spread=spread)

    def allocate(self, weights: LazyStateDict) -> None:
        place(self.model, weights, self.device, self.settings.seed)
        everyone = dist.group.WORLD if self.ranks > 1 else None
        collectives.set_groups(collectives.ProcessGroups(copies=everyone, expert_copies=everyone))

    def cast_down(self, parameters: list[nn.Parameter]) -> None:
        """Hold the matrices among these in the compute dtype. A CPU keeps them in fp32, in which it evaluates."""
        if devices.is_accelerator(self.device):
            cast_down(set(parameters) & set(matrices(self.model)), self.kernels.dtype)

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and stored buffers that this rank holds, under the model's names."""
        return {name: tensor for name, tensor in model_tensors(self.model).items() if not tensor.is_meta}

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: t for name, t in self.tensors().items() if isinstance(t, nn.Parameter) and t.requires_grad}

    # Giving way, when a first step has failed on a single device.

    def use_less_memory(self) -> str | None:
        """Halve the microbatch, or else recompute every block. Says which; None if the settings allow neither."""
        settings = self.settings
        groups = math.ceil(min(self.micro.rows, settings.batch_rows) / self.grid.group)
        if groups > 1 and settings.micro_rows is None:
            rows = equal_rows(self.model, settings, math.ceil(groups / 2) * self.grid.group)
            self.micro = replace(self.micro, rows=rows)
            return f"--micro-rows {rows}"
        left_to_us = settings.recompute is None and settings.recompute_blocks is None and settings.micro_rows is None
        if left_to_us and self.micro.recomputed_share < 1 and self.model.blocks():
            self.micro = replace(self.micro, recompute="all", kept_share=0.0)
            self._wrap_blocks()
            return "--recompute all"
        return None

    def stop_compiling(self) -> None:
        self.kernels = self.kernels.without_compiler()

    # Sharing out the rows.

    def microbatches(self, stream: Stream, step: int) -> list[Batch]:
        """This rank's part of a step. It uses no collective, so it may run ahead in a thread."""
        batches = self.cut_step(partial(stream.rows, step), stream.size(step), stream.indivisible)
        if devices.pins_memory(self.device):
            devices.enter(self.device)
            return [batch.pinned() for batch in batches]
        return list(batches)

    def cut_step(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        return self.cut(read, size, indivisible)

    def cut(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        """This rank's microbatches of `size` rows. A rank that has none still runs one, which counts for nothing."""
        start, stop = self.grid.rows(size, self.rank)
        if start == stop:
            return [self.blank(read, size, indivisible)]
        return self.micro.cut(read, start, stop, indivisible)

    def blank(self, read: Read, size: int, indivisible: bool = False) -> Batch:
        batch = read(0, min(size, self.grid.group)).blank()
        if self.micro.fill and not indivisible:
            return batch.filled_up(self.micro.rows)
        return batch

    # What a step calls.

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Around all the passes of a step or an evaluation: the chosen kernels, and weights that are cast once."""
        casts = nullcontext() if self.casts is None else self.casts.in_place()
        with devices.explaining_memory(MEMORY_ADVICE), self.kernels.active(), casts:
            yield

    def autocast(self) -> AbstractContextManager:
        """Around a forward pass. A run on a CPU evaluates in fp32, as bf16 could round a short fine-tuning away."""
        has_fp32_weights = not devices.is_accelerator(self.device) and self.settings.layout.shard == 1
        if self._measuring and self.trains and has_fp32_weights:
            return nullcontext()
        return self.kernels.autocast(self.device)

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
        self._measuring = True
        try:
            with self.computing():
                for batch in self.cut(read, len(rows), rows.indivisible):
                    with self.autocast():
                        sums = self.measure_batch(batch.to(self.device))
                    add(totals, {name: value.cpu().double() for name, value in sums.items()})
        finally:
            self._measuring = False
        return self.sum_over_ranks(totals)

    @contextmanager
    def inference(self) -> Iterator[Model]:
        """The whole model with its current weights, to generate with. It changes nothing that training depends on.

        All ranks enter together. Inside, each may run the model as often as it likes, without waiting for the others.
        """
        self.set_training(False)
        eager = self.kernels.without_compiler()  # the shapes change with every token
        self._measuring = True
        try:
            with torch.no_grad(), self.computing(), eager.active(), self.autocast(), self.whole_model() as model:
                yield model
        finally:
            self._measuring = False

    def whole_model(self) -> AbstractContextManager[Model]:
        return nullcontext(self.model)

    def inference_memory(self) -> int:
        """The bytes that are spare inside `inference`, from which a generator sizes its batch."""
        return self._spare_bytes

    def measure_batch(self, batch: Batch) -> dict[str, Tensor]:
        measures, _ = self.model_with_loss(batch)
        return measures
