"""Copies of the metrics in TensorBoard and Weights & Biases. Once started, their failure never stops training."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import import_extra, notice
from treadle.job import Job
from treadle.settings.run import Settings
from treadle.storage.files import read_json, read_text, write_text

UPLOAD_SECONDS = 120
"""How long the end of a run waits for Weights & Biases."""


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

    def close(self, exit_status: int) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, job: Job, run: Path, first_step: int) -> None:
        import wandb

        # The id lives in the run folder, so charts go on after a resume or a move, and begin anew with a new folder.
        identity = run / "wandb-id.txt"
        if not identity.exists():
            write_text(identity, uuid.uuid4().hex[:16])
        chosen = job.settings.wandb
        self.run = wandb.init(
            project=chosen.project,
            entity=chosen.entity,
            group=chosen.group,
            tags=list(chosen.tags),
            name=run.name,
            id=read_text(identity).strip(),
            resume="allow",
            reinit="create_new",  # a run that the user's script has open is not ours to write to or finish
            settings=wandb.Settings(finish_timeout=UPLOAD_SECONDS),
            config=read_json(run / "record.json")["definition"],
        )
        self.run.define_metric("*", step_metric="step")  # its own counter refuses the steps that a resume repeats

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        self.run.log({"step": step, **numbers})

    def close(self, exit_status: int) -> None:
        self.run.finish(exit_code=exit_status)


class MetricLoggers:
    def __init__(self, job: Job, run: Path, first_step: int) -> None:
        kinds: list[type[TensorBoard | WeightsAndBiases]] = []
        if job.settings.tensorboard:
            kinds.append(TensorBoard)
        if job.settings.wandb.project:
            kinds.append(WeightsAndBiases)
        self.loggers: dict[type, TensorBoard | WeightsAndBiases] = {}
        for kind in kinds:
            with self._dropped_on_failure(kind):
                self.loggers[kind] = kind(job, run, first_step)

    def write(self, metrics: Mapping[str, Any]) -> None:
        numbers = {key: value for key, value in metrics.items() if key != "step" and isinstance(value, int | float)}
        for kind, logger in list(self.loggers.items()):
            with self._dropped_on_failure(kind):
                logger.write(metrics["step"], numbers)

    def close(self, exit_status: int) -> None:
        for kind, logger in list(self.loggers.items()):
            with self._dropped_on_failure(kind):
                logger.close(exit_status)

    @contextmanager
    def _dropped_on_failure(self, kind: type) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notice(f"The {kind.__name__} mirror failed ({error}). Training goes on without it.")
            self.loggers.pop(kind, None)
