"""How much goes through the model at once. It follows from shapes and total memory, never from timing."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from treadle.batch import Batch
from treadle.errors import SettingsError
from treadle.models.base import Model
from treadle.ops import device as devices
from treadle.parallel.grid import Grid
from treadle.settings.run import ShapedSettings

CPU_ACTIVATION_BYTES = 2**27
"""A CPU gains nothing from more, unless the weights are so large that passing over them needs amortising."""
WORKER_VALUES = 2**19
"""Workers take turns at Python. For each of them, a layer's activations must be this large to outweigh that."""
SPARE_GRADIENT_BYTES = 2**27
"""Each further worker has gradients of its own. A model with more than this has operators that divide well."""

Read = Callable[[int, int], Batch]
"""Gives rows [start, stop)."""


@dataclass(frozen=True)
class Microbatching:
    rows: int
    tokens: int | None = None
    """If set, a row is cut between its documents into pieces of about this many tokens."""
    trim: bool = True
    """Drop trailing padding. An accelerator keeps it, as each new shape would be compiled anew."""
    recompute: str = "none"
    workers: int = 1
    """How many microbatches a CPU runs side by side."""

    def cut(self, read: Read, start: int, stop: int, indivisible: bool) -> Iterator[Batch]:
        """The microbatches of rows [start, stop), which `read` gives."""
        rows = 1 if indivisible else self.rows
        for first in range(start, stop, rows):
            batch = read(first, min(first + rows, stop))
            if self.tokens is not None and not indivisible:
                yield from batch.split_documents(self.tokens)
            elif self.trim:
                yield batch.trimmed()
            else:
                yield batch


def state_bytes(
    model: Model, settings: ShapedSettings, training: bool = True, device: torch.device | None = None
) -> int:
    """Weights, gradients, optimizer state and EMA, as far as they lie on the device of the rank that holds most."""
    if not training:
        return sum(parameter.nbytes for parameter in model.parameters())
    share = Grid(settings.layout, settings.layout.degree, model).share()
    compute_bytes = devices.compute_dtype(device or torch.device("cpu"), settings.precision).itemsize
    master_bytes = max(parameter.itemsize for parameter in model.parameters())
    if settings.optim.offload:
        per_trained = 2 * compute_bytes  # weight and gradient
    else:
        per_trained = 4 * master_bytes  # and two moments
        if settings.ema is not None:
            per_trained += master_bytes
    frozen = share.held - share.trained
    return compute_bytes * frozen + per_trained * share.trained + 2 * master_bytes * share.gathered


def choose_microbatching(
    model: Model, settings: ShapedSettings, device: torch.device, memory: int, state: int, cores: int = 1
) -> Microbatching:
    """For a rank with `memory` bytes, of which `state` are taken. Refuses a run that cannot fit.

    A pipeline changes little here: with 1/P of the layers, a rank has about P microbatches under way.
    """
    accelerator = devices.is_accelerator(device)
    fewest_tokens = settings.seq_len * (model.row_group or 1)
    per_token = model.activation_size() * devices.compute_dtype(device, settings.precision).itemsize
    usable = 0.7 if accelerator else 0.9
    free = usable * memory - state

    recompute = settings.recompute
    if recompute is None:
        recompute = "none" if per_token * fewest_tokens <= free else "all"
    if recompute != "none":  # one block's activations, and each block's input
        per_token = int(per_token * min(1.0, 0.1 + 1 / max(1, len(model.blocks()))))
    needed = state + per_token * fewest_tokens
    if needed > memory:
        raise SettingsError(
            f"This run needs at least {needed / 2**30:.1f} GB a rank, and there are "
            f"{memory / 2**30:.1f} GB. On a laptop take a small preset (quick, moe-laptop, encoder-laptop); "
            "otherwise shard it with --layout.shard, or lower --seq-len."
        )
    if settings.micro_rows is not None:
        return Microbatching(settings.micro_rows, trim=not accelerator, recompute=recompute)

    room = _Room(model, settings.seq_len, free, per_token, accelerator)
    # Ranks that compute together need equal numbers of microbatches, which documents would not give.
    on_its_own = not accelerator and settings.layout.degree == 1
    if on_its_own and room.tokens(workers=1) < settings.seq_len and model.row_group is None:
        return Microbatching(1, tokens=room.tokens(workers=1), recompute=recompute)
    if recompute == "none" and can_work_side_by_side(model, settings, device):
        side_by_side = _side_by_side(room, settings, cores)
        if side_by_side is not None:
            return side_by_side
    return Microbatching(room.rows(workers=1), trim=not accelerator, recompute=recompute)


@dataclass(frozen=True)
class _Room:
    """The memory that is left for activations, and how large a microbatch it is worth filling."""

    model: Model
    seq_len: int
    free_bytes: float
    bytes_per_token: int
    accelerator: bool

    def tokens(self, workers: int) -> int:
        budget = self.free_bytes
        if not self.accelerator:
            useful = max(CPU_ACTIVATION_BYTES, 8 * self.model.parameter_count())
            budget = min(budget / workers, useful)
        return max(256, int(budget / self.bytes_per_token))

    def rows(self, workers: int) -> int:
        group = self.model.row_group or 1
        return max(1, self.tokens(workers) // (self.seq_len * group)) * group


def _side_by_side(room: _Room, settings: ShapedSettings, cores: int) -> Microbatching | None:
    """The most workers that have even shares of the cores, nearly even shares of the rows, and enough to do."""
    model = room.model
    group = model.row_group or 1
    groups = math.ceil(settings.batch_rows / group / settings.ranks)
    layer_values = settings.seq_len * model.activation_size() / max(1, len(model.blocks()))
    for workers in range(cores, 1, -1):
        if cores % workers:
            continue
        turns = math.ceil(groups * group / workers / room.rows(workers))
        rows = math.ceil(groups / workers / turns) * group
        nearly_even = groups * group >= 0.85 * workers * turns * rows
        enough_to_do = rows * layer_values >= workers * WORKER_VALUES
        fits = workers * (SPARE_GRADIENT_BYTES + rows * settings.seq_len * room.bytes_per_token) <= room.free_bytes
        if nearly_even and enough_to_do and fits:
            return Microbatching(rows, workers=workers)
    return None


def can_work_side_by_side(model: Model, settings: ShapedSettings, device: torch.device) -> bool:
    if devices.is_accelerator(device) or not model.stateless:
        return False
    if settings.layout.degree > 1 or settings.compile or settings.optim.offload:
        return False
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return gradient_bytes <= SPARE_GRADIENT_BYTES
