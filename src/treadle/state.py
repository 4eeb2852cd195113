"""A job's weights, optimizer state and moving average, in this rank's memory, and their evaluation."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from treadle.batch import Batch
from treadle.collectives import local
from treadle.job import Evaluation, Job
from treadle.models.parameters import specs
from treadle.objectives.tags import summarize_sets
from treadle.optim.ema import Ema
from treadle.parallel.choose import make_layout


class TrainingState:
    """Places the job's model and optimizer on this rank. That changes them, so a job can be used only once."""

    def __init__(self, job: Job) -> None:
        settings = job.settings
        self.job = job
        self.optimizer = job.optimizer
        roles = specs(job.model)  # sharding replaces the parameters that carry them
        self.head_size = _head_size(job)  # a head that is computed from several parameters needs them unsharded
        self.layout = make_layout(job)
        self.layout.connect()

        self.setup_seconds = job.setup_seconds
        if job.prepare is not None:
            started = time.perf_counter()
            job.prepare.start(job, self.layout)
            self.setup_seconds += time.perf_counter() - started

        for files in job.frozen.values():
            self.layout.place_frozen(files.model, files.weights)
        self.layout.place(job.weights, shapes_vary=job.prepare is not None)

        trained = self.layout.trained()
        offload = self.layout.settings.optim.offload
        if self.optimizer.settings.offload is None:  # it was left for the layout to decide
            self.optimizer.settings = replace(self.optimizer.settings, offload=offload)
        with self.layout.execution.explaining_memory():
            self.optimizer.bind(trained, roles)
        self.optimizer.check_start()
        if offload:
            self.layout.execution.cast_down(trained.values())
        self.ema = None if settings.ema is None else Ema(self.optimizer, settings.ema)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a checkpoint holds, sharing its memory: loading into these restores the run."""
        borrowed = self.job.model.borrowed()
        weights = {name: tensor.detach() for name, tensor in self.layout.tensors().items() if name not in borrowed}
        groups = {"model": weights | self.optimizer.masters, "optimizer": self.optimizer.state()}
        if self.ema is not None:
            groups["ema"] = self.ema.weights
        state: dict[str, Tensor] = {}
        for group, tensors in groups.items():
            state |= {f"{group}/{name}": tensor for name, tensor in tensors.items()}
        return state

    def snapshot(self) -> Callable[[], None]:
        """Copy all that an update changes to the host. Returns a function that puts it back."""
        changing = [*self.optimizer.masters.values(), *self.optimizer.state().values()]
        changing += [tensor for tensor in self.layout.tensors().values() if not isinstance(tensor, nn.Parameter)]
        if self.ema is not None:
            changing += self.ema.weights.values()
        copies = [local(tensor).to("cpu", copy=True) for tensor in changing]
        updates = self.optimizer.updates

        def restore() -> None:
            for tensor, copy in zip(changing, copies, strict=True):
                local(tensor).copy_(copy)
            self.optimizer.updates = updates
            self.optimizer.publish()

        return restore

    def evaluate(self, steps_done: int) -> dict[str, dict[str, Any]]:
        """Each evaluation's result by its name. The first is the run's."""
        results = {}
        for evaluation in self.job.evaluations:
            for name, weights_in_place in self._weights_to_score(evaluation.name):
                with weights_in_place:
                    results[name] = self._score(evaluation, steps_done)
        for task in self.job.tasks:
            for name, weights_in_place in self._weights_to_score(f"task/{task.name}"):
                with weights_in_place, self.layout.inference() as model:
                    results[name] = task.figures(model, self.layout.inference_memory())
        return results

    def _weights_to_score(self, name: str) -> Iterator[tuple[str, AbstractContextManager[Any]]]:
        """The live weights, their moving average or both: each as a name, and a context that puts it in the model."""
        wanted = self.job.settings.eval_weights
        if self.ema is None or wanted != "ema":
            yield name, nullcontext()
        if self.ema is not None and wanted != "live":
            yield f"{name}/ema", self.ema.applied()

    def _score(self, evaluation: Evaluation, steps_done: int) -> dict[str, Any]:
        def adjust(batch: Batch) -> Batch:
            return batch if evaluation.adjust is None else evaluation.adjust(batch, steps_done)

        sums = {name: self.job.measure(self.layout, rows, adjust) for name, rows in evaluation.sets.items()}
        return summarize_sets(self.job.objective, sums, evaluation.tags)


def _head_size(job: Job) -> int:
    try:
        return job.model.head().weight.numel()
    except NotImplementedError:  # a model of the user's own, whose objective needs none
        return 0
