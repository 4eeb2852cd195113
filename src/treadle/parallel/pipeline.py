"""The layout in which a rank holds some of the layers. PyTorch's schedules order the work."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from treadle.batch import Batch
from treadle.models.base import Output, PipelineModel, run_blocks
from treadle.objectives.totals import add, microbatch_loss, statistic_sums
from treadle.ops.profiling import profile_range
from treadle.optim.optimizer import Optimizer
from treadle.parallel.microbatch import Read
from treadle.parallel.sharded import Sharded

Carried = tuple[Tensor, ...]
"""What passes between stages: the residual stream [B, T, D], and the model's penalty so far."""


class Stage(nn.Module):
    """Some consecutive layers. Every stage reads the same rows, so only activations and their gradients travel."""

    def __init__(self, layout: "Pipelined", index: int) -> None:
        super().__init__()
        self.layout = layout
        self.index = index
        self.blocks = layout.grid.blocks(index)
        self.first = index == 0
        self.last = index == layout.settings.layout.stages - 1
        self.own = nn.ModuleList(layout.grid.modules(index))

    def forward(self, *carried: Tensor, number: Tensor) -> Any:
        """The last stage gives the loss of the numbered microbatch, or out of training the objective's measures."""
        layout, model = self.layout, self.layout.model
        assert isinstance(model, PipelineModel)
        batch = layout.batches[int(number)]
        with layout.execution.autocast():
            if self.first:
                carried = model.enter(batch), batch.weights.new_zeros(())
            x, penalty = carried
            output = run_blocks(self.blocks, Output(x, {}, penalty.clone()), model.context(batch, None))
            if not self.last:
                add(layout.totals, statistic_sums(output.statistics))
                return output.hidden, output.penalty
            output = output._replace(hidden=model.leave(output.hidden))
            with profile_range("loss"):
                if not layout.model_with_loss.training:
                    return layout.objective.measure(model, batch, output)
                terms = layout.objective.terms(model, batch, output)
        loss, sums = microbatch_loss(terms, layout.scales, output.statistics)
        add(layout.totals, sums)
        return loss + 0 * penalty  # each input owes the stage before it a gradient


class Pipelined(Sharded):
    pipelined = True
    # What the stages work on, and what they report.
    batches: list[Batch]
    scales: Mapping[str, float]
    totals: dict[str, Any]
    _planned: tuple[int, torch.Size] | None = None
    """The number and shape of the microbatches that the schedule was made for."""

    @cached_property
    def stages(self) -> list[Stage]:
        return [Stage(self, index) for index in self.grid.stages(self.rank)]

    def roots(self) -> Sequence[tuple[nn.Module, Sequence[nn.Module]]]:
        return [(stage, stage.blocks) for stage in self.stages]

    def cut_step(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        """A schedule takes microbatches of one shape. An epoch's short last step is filled up with blank rows."""
        count, rows = self.grid.microbatches(size, self.micro.rows, fixed=self.settings.micro_rows is not None)
        start, stop = self.grid.rows(size, self.rank)
        for first in range(start, start + count * rows, rows):
            batch = read(first, min(first + rows, stop)) if first < stop else self.blank(read, size)
            yield batch.padded(rows, self.settings.seq_len)

    def run_pipeline(self, batches: list[Batch], scales: Mapping[str, float], optimizer: Optimizer) -> dict[str, Any]:
        batches = [batch.to(self.device) for batch in batches]
        plan = len(batches), batches[0].tokens.shape
        if plan != self._planned:
            self.schedule = self._schedule(batches)
            self._planned = plan
        self.batches = batches
        self.scales = scales
        self.totals = {}
        optimizer.gradients()  # zeros to add to: a gradient that was put off would bring strides of its own
        numbers = torch.arange(len(batches))
        inputs = [numbers] if self.stages[0].first else []
        self.schedule.step(*inputs, number=numbers, target=numbers, return_outputs=False)
        self.reshard()
        return self.totals

    def _schedule(self, batches: list[Batch]) -> Any:
        self.set_training(False)
        with torch.no_grad():  # one pass shows the shapes, and so spares the schedule its own trial runs
            _, outputs = self._forward_only(batches[0])
        self.reshard()
        self.set_training(True)
        stages = [self._pipeline_stage(stage, outputs) for stage in self.stages]
        return make_schedule(self.settings.layout.schedule, stages, len(batches))

    def _pipeline_stage(self, stage: Stage, outputs: Mapping[int, Carried]) -> pipelining.PipelineStage:
        """PyTorch's wrapper of a stage. `outputs` are examples of what the stages give, by their index."""
        inputs = torch.arange(1) if stage.first else _examples(outputs[stage.index - 1])
        loss = torch.zeros((), device=self.device)
        results = _examples([loss] if stage.last else outputs[stage.index])
        splits_backward = self.grid.splits_backward(self.micro.recompute != "none")
        return pipelining.PipelineStage(
            stage,
            stage.index,
            self.settings.layout.stages,
            self.device,
            input_args=inputs,
            output_args=results,
            group=self.mesh.get_group("pipeline"),
            dw_builder=None if splits_backward else _no_later_gradients,
        )

    def measure_batch(self, batch: Batch) -> dict[str, Tensor]:
        return self._forward_only(batch)[0]

    def _forward_only(self, batch: Batch) -> tuple[dict[str, Tensor], dict[int, Carried]]:
        """Not every schedule can do this. Returns the last stage's measures, and the outputs that this rank saw."""
        self.batches = [batch]
        self.totals = {}
        outputs: dict[int, Any] = {-1: ()}
        for stage in self.stages:
            if stage.index - 1 not in outputs:
                outputs[stage.index - 1] = self._receive(stage.index - 1)
            outputs[stage.index] = stage(*outputs[stage.index - 1], number=torch.arange(1))
            if not stage.last and stage.index + 1 not in self.grid.stages(self.rank):
                self._send(outputs[stage.index], stage.index + 1)
        last_stage = self.settings.layout.stages - 1
        return outputs.get(last_stage, {}), outputs

    def _send(self, carried: Carried, stage: int) -> None:
        dist.send_object_list([[(tensor.shape, tensor.dtype) for tensor in carried]], self._holder(stage))
        for tensor in carried:
            dist.send(tensor.contiguous(), self._holder(stage), self.mesh.get_group("pipeline"))

    def _receive(self, stage: int) -> Carried:
        header: list[Any] = [None]
        dist.recv_object_list(header, self._holder(stage))
        carried = tuple(torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in header[0])
        for tensor in carried:
            dist.recv(tensor, self._holder(stage), self.mesh.get_group("pipeline"))
        return carried

    def _holder(self, stage: int) -> int:
        """The rank that holds this stage, in this rank's pipeline."""
        pipeline = range(self.rank % self.grid.peers, self.ranks, self.grid.peers)
        return next(rank for rank in pipeline if stage in self.grid.stages(rank))


def make_schedule(name: str, stages: list[Any], microbatches: int) -> Any:
    options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
    if name == "1f1b":
        return pipelining.Schedule1F1B(stages[0], microbatches, **options)
    kinds: dict[str, Callable[..., Any]] = {
        "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,  # with one stage a rank, this is ZB-H1
        "dualpipe-v": pipelining.ScheduleDualPipeV,
    }
    return kinds[name](stages, microbatches, **options)


def _no_later_gradients() -> Callable[[], None]:
    """Given this as its `dw_builder`, a stage takes the weights' gradients together with the input's."""
    return lambda: None


def _examples(tensors: Iterable[Tensor]) -> Carried:
    return tuple(tensor.new_empty(tensor.shape).requires_grad_() for tensor in tensors)
