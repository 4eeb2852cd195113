"""The job under test: built anew for each trial, on a few of its rows, and with nothing sent or kept anywhere."""

import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.data.stream import Stream, WrappedStream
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
from treadle.step import Trainer

STEPS = 2
CPU_FLOPS = 2e11
"""For one pass over the rows. A large model on a CPU gets shorter ones."""
_AT_THEIR_DEFAULTS = (
    # These would send or keep something.
    "checkpoints",
    "push_to",
    "tensorboard",
    "wandb",
    "watch",
    "profile",
    "keep_steps",
    "keep_every",
    # These would change what a short run does, or hide a fault in it.
    "fork",
    "eval_weights",
    "keep_best",
    "best",
    "patience",
    "batch_schedule",
    "skip_bad_steps",
    "skip_steps",
    "skip_spikes",
    "max_restarts",
)


class FewRows(WrappedStream):
    """The first rows of the first steps, over and over, cut to a length."""

    def __init__(self, stream: Stream, most_rows: int, seq_len: int) -> None:
        super().__init__(stream)
        self.most_rows = most_rows
        self.seq_len = seq_len

    def size(self, step: int) -> int:
        return min(self.most_rows, self.stream.size(step % STEPS))

    def rows(self, step: int, start: int, stop: int) -> Batch:
        return self.stream.rows(step % STEPS, start, stop).slots(0, self.seq_len)


class CheckedJob:
    def __init__(self, build: Callable[[], Job]) -> None:
        self._build = build
        self.original = build()
        self.settings = self.original.settings
        self.device = devices.choose(self.settings.device, "fp32")
        self.steps = min(STEPS, self.original.steps)
        # From the environment, as the ranks join only for the last check.
        self.ranks = int(os.environ.get("WORLD_SIZE", self.settings.ranks))
        self.is_first_rank = os.environ.get("RANK", "0") == "0"
        self.rows = self._enough_rows()
        self.seq_len = self._affordable_seq_len()
        self.stream = FewRows(self.original.stream, self.rows, self.seq_len)

        # Every trial starts from the same weights.
        self._tensors = model_tensors(self.original.model)
        self._specs = specs(self.original.model)
        self.weights: LazyStateDict = dict(self.original.weights)
        for name, tensor in self._tensors.items():
            if tensor.requires_grad or not tensor.is_meta:
                self.weights[name] = functools.partial(self._starting_values, name)

    def job(self, *, single_process: bool = True, dropout: bool = False, **changes: Any) -> Job:
        """A fresh job: in float32, at the peak rate from the first step, and without evaluation."""
        turn_off_dropout = not dropout and self._has_dropout
        with quiet():
            job = self._build()
        if job.model is self.original.model or job.optimizer is self.original.optimizer:
            raise SettingsError("check trains several times. Give it a function that builds a new model and optimizer.")
        defaults = Settings()
        settings = replace(
            job.settings,
            batch_rows=self.rows,
            seq_len=self.seq_len,
            stop_after=self.steps,
            log_every=1,
            precision="fp32",
            keep_last=STEPS,
            save=True,
            **{key: getattr(defaults, key) for key in _AT_THEIR_DEFAULTS},
        )
        if single_process:
            settings = replace(settings, ranks=1, layout=defaults.layout)
        settings = replace(settings, **changes)
        job.optimizer.schedule = replace(job.optimizer.schedule, warmup_steps=0)
        if turn_off_dropout:
            _hold_in_eval_mode(job.model)
        if job.prepare is not None:
            job = replace(job, prepare=job.prepare.for_check())
        return replace(job, settings=settings, stream=self.stream, weights=self.weights, evaluations=())

    def model(self) -> Model:
        """A fresh model with its weights, in eval mode."""
        return self.placed_model(self.job(dropout=True))

    def placed_model(self, job: Job) -> Model:
        for files in job.frozen.values():
            place(files.model, files.weights, self.device)
            files.model.float().eval().requires_grad_(False)
        place(job.model, self.weights, self.device, self.settings.seed)
        return job.model.float().eval()

    def batches(self) -> list[Batch]:
        """The first step's rows, cut no more than they must be."""
        if self.original.prepare is not None:
            return self._prepared
        size = self.stream.size(0)
        if self.stream.indivisible:
            return [self.stream.rows(0, row, row + 1).to(self.device) for row in range(size)]
        return [self.stream.rows(0, 0, size).to(self.device)]

    @functools.cached_property
    def _prepared(self) -> list[Batch]:
        with quiet():
            trainer = Trainer(self.job(dropout=True))
        batches = trainer.prepare(0, trainer.read(0)).batches
        return [Batch.stack(batches).trimmed().to(self.device)]

    @functools.cached_property
    def _has_dropout(self) -> bool:
        model = self.model().train()
        batch = self.batches()[0]
        with torch.no_grad():
            return not torch.equal(model(batch).hidden, model(batch).hidden)

    def _starting_values(self, name: str) -> Tensor:
        """A matrix that starts at zero gets noise: behind it, a fault in attention or an adapter could not show."""
        tensor = self._tensors[name]
        seed = self.settings.seed
        born_with_values = not tensor.is_meta and name not in self.original.weights
        if born_with_values:
            values = tensor.detach().cpu()
        else:
            values = starting_values(name, tensor.shape, self._specs.get(name), self.original.weights, seed)
        if tensor.requires_grad and tensor.ndim > 1 and not values.any():
            return 0.02 * torch.randn(values.shape, generator=torch_generator(seed, "check", name))
        return values

    def _enough_rows(self) -> int:
        """The fewest that give each rank work, and that the layout takes."""
        job = self.original
        make_grid(self.settings, job.model, self.ranks)  # refuses a layout that the run itself could not use
        fewest = max(
            4 if job.seq_len <= 512 else 2,
            (job.model.row_group or 1) * max(2, self.ranks),
            self.settings.micro_rows or 1,
        )
        whole_batch = job.stream.size(0)
        for rows in range(fewest, whole_batch):
            try:
                make_grid(replace(self.settings, batch_rows=rows, batch_schedule=()), job.model, self.ranks)
            except SettingsError:
                continue
            return rows
        return whole_batch

    def _affordable_seq_len(self) -> int:
        """The run's own, or a shorter one if a pass on a CPU would take more than CPU_FLOPS."""
        job = self.original
        flops_a_token = 6 * self.rows * job.model.active_parameter_count()
        seq_len = max(128, int(CPU_FLOPS / flops_a_token))
        is_whole = job.prepare is not None or job.stream.rows(0, 0, 1).groups is not None  # such rows cannot be cut
        if is_whole or seq_len >= job.seq_len or devices.is_accelerator(self.device):
            return job.seq_len
        for step in range(self.steps):  # as far as the first targets, which a long prompt may delay
            trained_slots = job.stream.rows(step, 0, 1).weights.any(0).nonzero()
            if len(trained_slots) > 0:
                seq_len = max(seq_len, int(trained_slots[0]) + 16)
        return min(seq_len, job.seq_len)


def _hold_in_eval_mode(model: Model) -> None:
    """That turns off any model's dropout. The trainer calls train(), so that must do nothing from now on."""
    for module in model.eval().modules():
        module.train = lambda mode=True, module=module: module  # type: ignore[method-assign, misc]


@contextmanager
def quiet() -> Iterator[None]:
    """The first build has said all that there is to say."""
    with redirect_stderr(io.StringIO()):
        yield
