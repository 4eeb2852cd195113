"""How much goes through the model at once. It follows from shapes and total memory, never from timing."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from treadle.batch import Batch
from treadle.errors import SettingsError
from treadle.models.base import Model
from treadle.models.changed import Changed
from treadle.models.lora import Adapted
from treadle.models.shapes import kernel_shapes
from treadle.objectives.base import Objective
from treadle.ops import device as devices
from treadle.parallel.grid import Grid
from treadle.settings.run import ShapedSettings

CPU_ACTIVATION_BYTES = 2**27
"""A CPU gains nothing from more, unless the weights are so large that passing over them needs amortising."""
WORKER_VALUES = 2**19
"""Workers take turns at Python. For each of them, a layer's activations must be this large to outweigh that."""
SPARE_GRADIENT_BYTES = 2**27
"""Each further worker has gradients of its own. A model with more than this has operators that divide well."""
LARGEST_STATE_SHARE = 0.5
"""Of a GPU's memory, for weights, gradients and optimizer state, before they are offloaded by default."""
BATCH_BYTES_PER_TOKEN = 20
"""At the least: a token, its target and its weight."""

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


def check_step_fits(settings: ShapedSettings, ranks: int, local_ranks: int) -> None:
    """A rank reads all its rows of a step before it runs any, and those of the next step meanwhile."""
    rows = max([settings.batch_rows, *(rows for _, rows in settings.batch_schedule)])
    needed = 2 * math.ceil(rows / ranks) * settings.seq_len * BATCH_BYTES_PER_TOKEN
    memory = devices.total_memory(torch.device("cpu"), local_ranks)
    if needed > memory:
        raise SettingsError(
            f"A batch of {rows:,} rows of {settings.seq_len:,} tokens needs {needed / 2**30:,.1f} GB a rank just to "
            f"be read, and there are {memory / 2**30:,.1f} GB. Lower --batch-rows or --seq-len, or use more ranks."
        )


def state_bytes(
    model: Model, settings: ShapedSettings, training: bool = True, device: torch.device | None = None
) -> int:
    """Weights, gradients, optimizer state and EMA, as far as they lie on the device of the rank that holds most."""
    if not training:
        return sum(parameter.nbytes for parameter in model.parameters())
    share = Grid(settings.layout, settings.layout.degree, model).share()
    compute_bytes = devices.compute_dtype(device or torch.device("cpu"), settings.precision).itemsize
    master_bytes = max(parameter.itemsize for parameter in model.parameters())
    accelerator = device is not None and devices.is_accelerator(device)
    held_bytes = compute_bytes if accelerator else master_bytes  # of a weight that is frozen, or has a master elsewhere
    if settings.optim.offload:
        per_trained = 2 * held_bytes  # weight and gradient
    else:
        per_trained = 4 * master_bytes  # and two moments
        if settings.ema is not None:
            per_trained += master_bytes
    frozen = held_bytes * (share.held - share.trained - share.packed) + share.packed
    return frozen + per_trained * share.trained + (held_bytes + master_bytes) * share.gathered


def with_offloading_decided(
    model: Model, settings: ShapedSettings, device: torch.device, memory: int
) -> ShapedSettings:
    """If the settings leave it open, offload only a state that would leave too little of a GPU for activations."""
    if settings.optim.offload is not None:
        return settings
    may_offload = devices.is_accelerator(device) and settings.layout.degree == 1
    offload = may_offload and state_bytes(model, settings, device=device) > LARGEST_STATE_SHARE * memory
    return replace(settings, optim=replace(settings.optim, offload=offload))


def frozen_bytes(models: Sequence[Model], settings: ShapedSettings, device: torch.device, sharded: bool = True) -> int:
    """What a rank holds of the models that are only run. At most their blocks are sharded."""
    shards = settings.layout.shard if sharded else 1
    value_bytes = 4
    if devices.is_accelerator(device):
        value_bytes = devices.compute_dtype(device, settings.precision).itemsize
    total = 0
    for model in models:
        in_blocks = {parameter for block in model.blocks() for parameter in block.parameters()}
        for parameter in model.parameters():
            size = parameter.numel() * min(value_bytes, parameter.itemsize)  # a quantized one is bytes
            total += size // shards if parameter in in_blocks else size
    return total


def choose_microbatching(
    model: Model, settings: ShapedSettings, device: torch.device, memory: int, state: int, cores: int = 1
) -> Microbatching:
    """For a rank with `memory` bytes, of which `state` are taken. Refuses a run that cannot fit.

    A pipeline changes little here: with 1/P of the layers, a rank has about P microbatches under way.
    """
    accelerator = devices.is_accelerator(device)
    fewest_tokens = settings.seq_len * (model.row_group or 1)
    per_token = _activation_bytes(model, settings, device)
    usable = 0.7 if accelerator else 0.9
    free = usable * memory - state

    casts = _cast_bytes(model, settings, device)
    row_share = (free - casts) / (per_token * fewest_tokens)
    recompute, kept_share = _choose_recomputation(model, settings, accelerator, row_share)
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
    """The rows that cut a rank's share into as few microbatches as `most` would, all of one size: 4 x 48 for 58."""
    if settings.layout.pipeline > 1 or settings.batch_schedule:  # these cut each step in a way of their own
        return most
    group = model.row_group or 1
    ranks = int(os.environ.get("WORLD_SIZE", settings.ranks))
    groups = math.ceil(settings.batch_rows / group / ranks)
    count = math.ceil(groups * group / most)
    return math.ceil(groups / count) * group


def _cast_bytes(model: Model, settings: ShapedSettings, device: torch.device) -> int:
    """Of the half-precision copy of the trained weights that an accelerator keeps during a step."""
    dtype = devices.compute_dtype(device, settings.precision)
    keeps_copy = settings.layout.shard == 1 and not settings.optim.offload
    if dtype == torch.float32 or not keeps_copy or not devices.is_accelerator(device):
        return 0
    return dtype.itemsize * Grid(settings.layout, settings.layout.degree, model).share().trained


def _activation_bytes(model: Model, settings: ShapedSettings, device: torch.device) -> int:
    """What one token leaves for the backward pass, without recomputation."""
    total = model.activation_size() * devices.compute_dtype(device, settings.precision).itemsize
    if devices.keeps_attention_weights(device):
        heads = kernel_shapes(model, settings.seq_len).heads
        total += len(model.blocks()) * (heads + 1) * settings.seq_len * 4  # in fp32; the one more is the mask
    return total


def _choose_recomputation(model: Model, settings: ShapedSettings, accelerator: bool, room: float) -> tuple[str, float]:
    """The mode, and the share of blocks that it spares. `room` is the share of one row's activations that would fit."""
    blocks = len(model.blocks())
    if settings.recompute_blocks is not None:
        return settings.recompute or "all", 1 - settings.recompute_blocks / blocks
    if settings.recompute is not None:
        return settings.recompute, 0.0
    if room >= 1:
        return "none", 0.0
    if accelerator:
        for kept in range(blocks - 1, 0, -1):
            if _memory_share(model, kept / blocks) <= room:
                return "all", kept / blocks
    return "all", 0.0


def _memory_share(model: Model, kept_share: float) -> float:
    """Of the activations, under recomputation: the kept blocks', the others' inputs, and the one block in hand."""
    return min(1.0, kept_share + 0.1 * (1 - kept_share) + 1 / max(1, len(model.blocks())))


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
    if devices.is_accelerator(device) or not is_stateless(model):
        return False
    if not torch.backends.openmp.is_available():  # only there has each thread a number of cores of its own
        return False
    if settings.layout.degree > 1 or settings.compile or settings.optim.offload:
        return False
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return gradient_bytes <= SPARE_GRADIENT_BYTES


def is_stateless(part: Model | Objective) -> bool:
    """Whether it, or its exact class, says so. An inherited promise says nothing of what a subclass has added."""
    if "stateless" in vars(part):
        return part.stateless
    for cls in type(part).__mro__:
        only_changes_saving = issubclass(cls, Adapted | Changed) and cls.__module__.startswith("treadle.")
        if not only_changes_saving:
            return vars(cls).get("stateless", False)
    return False
