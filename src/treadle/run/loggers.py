"""Copies of the metrics in TensorBoard and Weights & Biases. Once started, their failure never stops training."""

import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from treadle.errors import import_extra, notice
from treadle.job import Job
from treadle.settings.run import Settings
from treadle.storage.files import read_json, read_text, write_text


def check_loggers(settings: Settings) -> None:
    if settings.tensorboard:
        import_extra("tensorboard", "tensorboard", "--tensorboard")
    if settings.wandb.project:
        import_extra("wandb", "wandb", "--wandb.project")


class TensorBoard:
    def __init__(self, job: Job, run: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(run / "tensorboard"), purge_step=first_step)

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, job: Job, run: Path, first_step: int) -> None:
        import wandb

        # The id lives in the run folder, so charts go on after a resume or a move, and begin anew with a new folder.
        chosen, identity = job.settings.wandb, run / "wandb-id.txt"
        if not identity.exists():
            write_text(identity, uuid.uuid4().hex[:16])
        self.run = wandb.init(
            project=chosen.project,
            entity=chosen.entity,
            group=chosen.group,
            tags=list(chosen.tags),
            name=run.name,
            id=read_text(identity).strip(),
            resume="allow",
            config=read_json(run / "record.json")["definition"],
        )
        self.run.define_metric("*", step_metric="step")  # its own counter refuses the steps that a resume repeats

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        self.run.log({"step": step, **numbers})

    def close(self) -> None:
        self.run.finish()


class MetricLoggers:
    def __init__(self, job: Job, run: Path, first_step: int) -> None:
        self.mirrors: dict[type, Any] = {}
        wanted = {TensorBoard: job.settings.tensorboard, WeightsAndBiases: job.settings.wandb.project}
        for kind in (kind for kind, on in wanted.items() if on):
            self.mirrors[kind] = None
        self._each(lambda kind: self.mirrors.update({kind: kind(job, run, first_step)}))

    def write(self, metrics: Mapping[str, Any]) -> None:
        numbers = {key: value for key, value in metrics.items() if key != "step" and isinstance(value, int | float)}
        self._each(lambda kind: self.mirrors[kind].write(metrics["step"], numbers))

    def close(self) -> None:
        self._each(lambda kind: self.mirrors[kind].close())

    def _each(self, action: Callable[[type], object]) -> None:
        for kind in list(self.mirrors):
            try:
                action(kind)
            except Exception as error:
                notice(f"The {kind.__name__} mirror failed ({error}). Training goes on without it.")
                del self.mirrors[kind]
