"""The precision in which a recipe trains on a CPU."""

from dataclasses import replace

from treadle.job import Job
from treadle.models.base import Model
from treadle.models.parameters import Role, dense_shapes, specs
from treadle.ops import device as devices
from treadle.ops.cpu import processor


def with_cpu_precision(job: Job) -> Job:
    """--precision, else the run's own, else bf16 where it is faster. The choice is stored, so a resume keeps it."""
    settings = job.settings
    if settings.precision == "fp16" or (settings.device or devices.find().type) != "cpu":
        return job
    chosen = settings.precision or settings.cpu_precision
    if chosen is None:
        chosen = "bf16" if processor.gains_from_bf16(_width(job.model)) else "fp32"
    precision = "bf16" if chosen == "bf16" else settings.precision
    return replace(job, settings=replace(settings, precision=precision, cpu_precision=chosen))


def _width(model: Model) -> int:
    """The shorter side of the model's largest hidden matrix."""
    shapes = dense_shapes(model)  # a matrix in 4 bits is held as one long row of bytes
    sides = [min(shapes[name]) for name, spec in specs(model).items() if spec.role is Role.MATRIX]
    return max(sides, default=0)
