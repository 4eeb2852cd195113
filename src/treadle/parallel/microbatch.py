"""How much goes through the model at once. It follows from shapes and total memory, never from timing."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from treadle.batch import Batch
from treadle.errors import SettingsError
from treadle.models.base import Model
from treadle.models.changed import Changed
from treadle.models.lora import Adapted
from treadle.objectives.base import Objective
from treadle.ops import device as devices
from treadle.parallel.memory import activation_bytes, cast_bytes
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
    fill: bool = False
    """Fill a short microbatch up with blank rows, so that compiled blocks see one shape."""
    kept_share: float = 0.0
    """Under recomputation, the share of the blocks that keep their activations all the same."""

    @property
    def recomputed_share(self) -> float:
        return 0.0 if self.recompute == "none" else 1 - self.kept_share

    def cut(self, read: Read, start: int, stop: int, indivisible: bool) -> Iterator[Batch]:
        """The microbatches of rows [start, stop), which `read` gives."""
        rows = 1 if indivisible else self.rows
        for first in range(start, stop, rows):
            batch = read(first, min(first + rows, stop))
            if self.tokens is not None and not indivisible:
                yield from batch.split_documents(self.tokens)
            elif self.trim:
                yield batch.trimmed()
            elif self.fill:
                yield batch.filled_up(rows)
            else:
                yield batch


def choose_microbatching(
    model: Model, settings: ShapedSettings, device: torch.device, memory: int, state: int, cores: int = 1
) -> Microbatching:
    """For a rank with `memory` bytes, of which `state` are taken. Refuses a run that cannot fit.

    A pipeline changes little here: with 1/P of the layers, a rank has about P microbatches under way.
    """
    accelerator = devices.is_accelerator(device)
    fewest_tokens = settings.seq_len * (model.row_group or 1)
    per_token = activation_bytes(model, settings, device)
    usable = 0.7 if accelerator else 0.9
    free = usable * memory - state

    casts = cast_bytes(model, settings, device)
    rows_that_fit = (free - casts) / (per_token * fewest_tokens)
    recompute, kept_share = _choose_recomputation(model, settings, accelerator, rows_that_fit)
    if recompute == "none" or kept_share > 0:  # with every block recomputed, no cast of theirs is kept
        free -= casts
    if recompute != "none":
        per_token = int(per_token * _memory_share(model, kept_share))
    needed = state + per_token * fewest_tokens
    if needed > memory:
        raise SettingsError(
            f"This run needs at least {needed / 2**30:.1f} GB a rank, and there are "
            f"{memory / 2**30:.1f} GB. On a laptop take a small preset (quick, moe-laptop, encoder-laptop); "
            "otherwise shard it with --layout.shard, or lower --seq-len. To fine-tune, add --adapter.rank 16 and "
            "--quantize nf4. `treadle plan` with the same flags names the least change that fits."
        )
    room = _Room(model, settings.seq_len, free, per_token, accelerator)
    micro = Microbatching(settings.micro_rows or room.rows(workers=1), recompute=recompute, kept_share=kept_share)
    if accelerator:
        return replace(micro, rows=equal_rows(model, settings, micro.rows), trim=False)
    if settings.micro_rows is not None:
        return micro

    # Ranks that compute together need equal numbers of microbatches, which documents would not give.
    on_its_own = settings.layout.degree == 1
    if on_its_own and room.tokens(workers=1) < settings.seq_len and model.row_group is None:
        return replace(micro, rows=1, tokens=room.tokens(workers=1))
    if recompute == "none" and can_work_side_by_side(model, settings, device):
        side_by_side = _side_by_side(room, settings, cores)
        if side_by_side is not None:
            return side_by_side
    return micro


def equal_rows(model: Model, settings: ShapedSettings, most: int) -> int:
    """Evens out the microbatches without adding one: 192 rows, of which at most 58 fit, run as 4 x 48."""
    if settings.layout.pipeline > 1 or settings.batch_schedule:  # these cut each step in a way of their own
        return most
    group = model.row_group or 1
    ranks = int(os.environ.get("WORLD_SIZE", settings.ranks))
    groups = math.ceil(settings.batch_rows / group / ranks)
    count = math.ceil(groups * group / most)
    return math.ceil(groups / count) * group


def _choose_recomputation(
    model: Model, settings: ShapedSettings, accelerator: bool, rows_that_fit: float
) -> tuple[str, float]:
    """The mode of recomputation, and the share of the blocks that keep their activations."""
    blocks = len(model.blocks())
    if settings.recompute_blocks is not None:
        return settings.recompute or "all", 1 - settings.recompute_blocks / blocks
    if settings.recompute is not None:
        return settings.recompute, 0.0
    if rows_that_fit >= 1:
        return "none", 0.0
    if accelerator:
        for kept in range(blocks - 1, 0, -1):
            if _memory_share(model, kept / blocks) <= rows_that_fit:
                return "all", kept / blocks
    return "all", 0.0


def _memory_share(model: Model, kept_share: float) -> float:
    """The share of the activations that is still stored under recomputation."""
    inputs_of_recomputed = 0.1 * (1 - kept_share)
    block_in_hand = 1 / max(1, len(model.blocks()))
    return min(1.0, kept_share + inputs_of_recomputed + block_in_hand)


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
    """Whether a CPU may run several microbatches at once, each on cores of its own."""
    if devices.is_accelerator(device) or not is_stateless(model):
        return False
    if not torch.backends.openmp.is_available():  # only there has each thread a number of cores of its own
        return False
    if settings.layout.degree > 1 or settings.compile or settings.optim.offload:
        return False
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return gradient_bytes <= SPARE_GRADIENT_BYTES


def is_stateless(part: Model | Objective) -> bool:
    """Whether it or its exact class sets `stateless`. An inherited value is ignored, as a subclass may add state."""
    if "stateless" in vars(part):
        return part.stateless
    for cls in type(part).__mro__:
        only_changes_saving = issubclass(cls, Adapted | Changed) and cls.__module__.startswith("treadle.")
        if not only_changes_saving:
            return vars(cls).get("stateless", False)
    return False
