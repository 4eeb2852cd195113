"""The job under test: built anew for each trial, on a few of its rows, and with nothing sent or kept anywhere."""

import functools
import io
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.data.stream import Stream
from treadle.errors import SettingsError
from treadle.job import Job
from treadle.models.base import Model
from treadle.models.parameters import specs
from treadle.models.placing import place, starting_values
from treadle.models.weights import LazyStateDict, model_tensors
from treadle.ops import device as devices
from treadle.parallel.refusals import make_grid
from treadle.seeds import torch_generator
from treadle.settings.run import Settings

STEPS = 2
CPU_FLOPS = 2e11
"""For one pass over the rows. A large model on a CPU gets shorter ones."""
_TURNED_OFF = (
    *("checkpoints", "push_to", "tensorboard", "wandb", "watch", "profile"),
    *("keep_best", "patience", "keep_steps", "keep_every", "batch_schedule", "skip_bad_steps", "max_restarts"),
)
_ALONE = ("ranks", "layout")


class FewRows(Stream):
    def __init__(self, stream: Stream, rows: int, width: int) -> None:
        self.stream, self.count, self.width, self.indivisible = stream, rows, width, stream.indivisible

    def size(self, step: int) -> int:
        return min(self.count, self.stream.size(step))

    def rows(self, step: int, start: int, stop: int) -> Batch:
        return self.stream.rows(step, start, stop).slots(0, self.width)


class CheckedJob:
    def __init__(self, build: Callable[[], Job]) -> None:
        self._build, self.original = build, build()
        self.settings, model = self.original.settings, self.original.model
        self.device, self.steps = devices.choose(self.settings.device), min(STEPS, self.original.steps)
        self.ranks = int(os.environ.get("WORLD_SIZE", self.settings.ranks))
        self.rows = self._enough_rows()
        self.width = self._affordable_width()
        self.stream = FewRows(self.original.stream, self.rows, self.width)
        self._tensors, self._specs = model_tensors(model), specs(model)
        given = {name for name, t in self._tensors.items() if t.requires_grad or not t.is_meta}
        self.weights: LazyStateDict = self.original.weights | {n: functools.partial(self._starting, n) for n in given}

    def job(self, *, alone: bool = True, dropout: bool = False, **changes: Any) -> Job:
        """In float32, at the peak rate from the first step, and without evaluation."""
        steady = not dropout and self._has_dropout
        with quiet():
            job = self._build()
        if job.model is self.original.model or job.optimizer is self.original.optimizer:
            raise SettingsError("check trains several times. Give it a function that builds a new model and optimizer.")
        plain = {key: getattr(Settings(), key) for key in _TURNED_OFF + _ALONE * alone}
        small = {"batch_rows": self.rows, "seq_len": self.width, "stop_after": self.steps, "log_every": 1}
        wanted: dict[str, Any] = plain | small | {"precision": "fp32", "keep_last": STEPS} | changes
        settings = replace(job.settings, **wanted)
        job.optimizer.schedule = replace(job.optimizer.schedule, warmup_steps=0)
        for module in job.model.eval().modules() if steady else ():
            module.train = lambda mode=True, module=module: module  # type: ignore[method-assign, misc]
        return replace(job, settings=settings, stream=self.stream, weights=self.weights, evaluations=())

    def model(self) -> Model:
        return self.placed(self.job(dropout=True))

    def placed(self, job: Job) -> Model:
        place(job.model, self.weights, self.device, self.settings.seed)
        return job.model.float().eval()

    def batches(self) -> list[Batch]:
        """The first step's rows, cut no more than they must be."""
        size = self.stream.size(0)
        cuts = range(size + 1) if self.stream.indivisible else (0, size)
        return [self.stream.rows(0, a, b).to(self.device) for a, b in itertools.pairwise(cuts)]

    @functools.cached_property
    def _has_dropout(self) -> bool:
        model, batch = self.model().train(), self.batches()[0]
        with torch.no_grad():
            return not torch.equal(model(batch).hidden, model(batch).hidden)

    def _starting(self, name: str) -> Tensor:
        """A matrix that starts at zero gets noise: behind it, a fault in attention or an adapter could not show."""
        tensor, weights, seed = self._tensors[name], self.original.weights, self.settings.seed
        born = not tensor.is_meta and name not in weights
        values = (
            tensor.detach().cpu() if born else starting_values(name, tensor.shape, self._specs.get(name), weights, seed)
        )
        if tensor.requires_grad and tensor.ndim > 1 and not values.any():
            return 0.02 * torch.randn(values.shape, generator=torch_generator(seed, "check", name))
        return values

    def _enough_rows(self) -> int:
        """The fewest that give each rank work, and that the layout takes."""
        job, ranks = self.original, self.ranks
        make_grid(self.settings, job.model, ranks)
        group, whole = job.model.row_group or 1, job.stream.size(0)
        least = max(4 if job.seq_len <= 512 else 2, group * max(2, ranks), self.settings.micro_rows or 1)
        for rows in range(least, whole):
            try:
                make_grid(replace(self.settings, batch_rows=rows, batch_schedule=()), job.model, ranks)
            except SettingsError:
                continue
            return rows
        return whole

    def _affordable_width(self) -> int:
        job = self.original
        width = max(128, int(CPU_FLOPS / (6 * self.rows * job.model.active_parameter_count())))
        if width >= job.seq_len or devices.is_accelerator(self.device):
            return job.seq_len
        for step in range(self.steps):  # as far as the first targets, which a long prompt may delay
            trained = job.stream.rows(step, 0, 1).weights.any(0).nonzero()
            width = max(width, int(trained[0]) + 16 if len(trained) else 0)
        return min(width, job.seq_len)


@contextmanager
def quiet() -> Iterator[None]:
    """The first build has said all that there is to say."""
    with redirect_stderr(io.StringIO()):
        yield


def documents(batch: Batch) -> Iterator[tuple[int, slice, Batch]]:
    """Each document's row, its slots, and itself as a batch that knows nothing of the others."""
    for row in range(len(batch)):
        ids, lengths = batch.documents[row, batch.real[row]].unique_consecutive(return_counts=True)
        for stop, length in zip(lengths.cumsum(0).tolist(), lengths.tolist(), strict=True):
            alone = batch[row : row + 1].slots(stop - length, stop)
            positions = torch.arange(length, device=ids.device)[None] if batch.prefix is None else alone.positions
            yield row, slice(stop - length, stop), replace(alone, documents=0 * alone.documents, positions=positions)


def longest_document(batch: Batch, most: int) -> Batch:
    return max((alone for _, _, alone in documents(batch)), key=lambda alone: alone.tokens.shape[1]).slots(0, most)
