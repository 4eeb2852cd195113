"""Which layout runs a job."""

import torch.distributed as dist

from treadle.job import Job
from treadle.parallel.layout import Layout
from treadle.parallel.refusals import refuse_pipeline


def make_layout(job: Job) -> Layout:
    """The other layouts are imported on use, as PyTorch's parts for them take seconds to load."""
    settings = job.settings
    refuse_pipeline(job, settings)
    kind = Layout
    if settings.layout.degree > 1 and dist.is_initialized():  # a launcher needs only the refusals
        from treadle.parallel.sharded import Sharded

        kind = Sharded
    if settings.layout.pipeline > 1 and dist.is_initialized():
        from treadle.parallel.pipeline import Pipelined

        kind = Pipelined
    return _layout_of(job, kind)


def check_job(job: Job) -> None:
    """Refuse what the job's layout would refuse. It allocates nothing, so call it before any process starts."""
    refuse_pipeline(job, job.settings)
    _layout_of(job, Layout)


def _layout_of(job: Job, kind: type[Layout]) -> Layout:
    unsharded = job.workload.unsharded_models
    return kind(job.settings, job.model, job.objective, frozen=job.frozen_models, unsharded=unsharded)
