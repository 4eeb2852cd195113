"""Which layout runs a job."""

import torch.distributed as dist

from treadle.job import Job
from treadle.models.base import Model
from treadle.objectives.base import Objective
from treadle.parallel.layout import Layout
from treadle.settings.run import ShapedSettings


def make_layout(settings: ShapedSettings, model: Model, objective: Objective) -> Layout:
    """The other layouts are imported on use, as PyTorch's parts for them take seconds to load."""
    if settings.layout.degree == 1 or not dist.is_initialized():  # a launcher needs only the refusals
        return Layout(settings, model, objective)
    if settings.layout.pipeline == 1:
        from treadle.parallel.sharded import Sharded

        return Sharded(settings, model, objective)
    from treadle.parallel.pipeline import Pipelined

    return Pipelined(settings, model, objective)


def check_job(job: Job) -> None:
    """Refuse what the job's layout would refuse. It allocates nothing, so call it before any process starts."""
    Layout(job.settings, job.model, job.objective)
