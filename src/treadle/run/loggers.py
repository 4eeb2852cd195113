"""Copies of the metrics in TensorBoard and Weights & Biases. Once started, their failure never stops training."""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import import_extra, notice
from treadle.job import Job
from treadle.run.record import RECORD
from treadle.run.watch import DECADES
from treadle.settings.run import Settings
from treadle.storage.files import read_json, read_text, write_text

UPLOAD_SECONDS = 120
"""How long the end of a run waits for Weights & Biases."""
WANDB_BINS = 512
"""The most that a histogram may have there."""


class Histogram(NamedTuple):
    counts: Sequence[int]
    edges: Sequence[float]
    """One more than the counts."""


def histograms(metrics: Mapping[str, Any]) -> dict[str, Histogram]:
    """Magnitudes over their base-10 logarithm, and routed tokens over the experts' numbers."""
    found = {}
    for name, counts in metrics.items():
        if name.startswith("histogram/"):
            found[name] = Histogram(counts, [*DECADES, DECADES.stop])
        elif name.startswith("router/") and name.endswith("/counts"):
            found[name] = Histogram(counts, [expert - 0.5 for expert in range(len(counts) + 1)])
    return found


def check_loggers(settings: Settings) -> None:
    if settings.tensorboard:
        import_extra("tensorboard", "tensorboard", "--tensorboard")
    if settings.wandb.project:
        import_extra("wandb", "wandb", "--wandb.project")


class TensorBoard:
    def __init__(self, job: Job, run: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(run / "tensorboard"), purge_step=first_step)

    def write(self, step: int, numbers: Mapping[str, float], histograms: Mapping[str, Histogram]) -> None:
        for name, value in numbers.items():
            self.writer.add_scalar(name, value, step)
        for name, (counts, edges) in histograms.items():
            middles = np.add(edges[:-1], edges[1:]) / 2
            self.writer.add_histogram_raw(
                name,
                min=edges[0],
                max=edges[-1],
                num=sum(counts),
                sum=float(middles @ counts),
                sum_squares=float(middles**2 @ counts),
                bucket_limits=edges[1:],
                bucket_counts=counts,
                global_step=step,
            )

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
            config=read_json(run / RECORD)["definition"],
        )
        self.run.define_metric("*", step_metric="step")  # its own counter refuses the steps that a resume repeats

    def write(self, step: int, numbers: Mapping[str, float], histograms: Mapping[str, Histogram]) -> None:
        import wandb

        charts = {}
        for name, (counts, edges) in histograms.items():
            width = math.ceil(len(counts) / WANDB_BINS)  # with more experts than bins, neighbours share one
            joined = np.add.reduceat(counts, range(0, len(counts), width))
            charts[name] = wandb.Histogram(np_histogram=(joined.tolist(), [*edges[:-1:width], edges[-1]]))
        self.run.log({"step": step, **numbers, **charts})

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
                logger.write(metrics["step"], numbers, histograms(metrics))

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
