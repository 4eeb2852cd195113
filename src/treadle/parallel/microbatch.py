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

    def cut(self, read: Callable[[int, int], Batch], start: int, stop: int, indivisible: bool) -> Iterator[Batch]:
        """The microbatches of rows [start, stop), which `read` gives."""
        rows = 1 if indivisible else self.rows
        for first in range(start, stop, rows):
            batch = read(first, min(first + rows, stop))
            if self.tokens is not None and not indivisible:
                yield from batch.split_documents(self.tokens)
            else:
                yield batch.trimmed() if self.trim else batch


def state_bytes(
    model: Model, settings: ShapedSettings, training: bool = True, device: torch.device | None = None
) -> int:
    """Weights, gradients, optimizer state and EMA, as far as they lie on the device of the rank that holds most."""
    held, trained, gathered = Grid(settings.layout, settings.layout.degree, model).share()
    narrow = devices.compute_dtype(device or torch.device("cpu"), settings.precision).itemsize
    if not training:
        return sum(parameter.nbytes for parameter in model.parameters())
    wide = max(parameter.itemsize for parameter in model.parameters())
    each = 2 * narrow if settings.optim.offload else wide * (4 + (settings.ema is not None))
    return narrow * (held - trained) + each * trained + 2 * wide * gathered


def choose_microbatching(
    model: Model, settings: ShapedSettings, device: torch.device, memory: int, state: int, cores: int = 1
) -> Microbatching:
    """For a rank with `memory` bytes, of which `state` are taken. Refuses a run that cannot fit.

    A pipeline changes little here: with 1/P of the layers, a rank has about P microbatches under way.
    """
    seq_len, group = settings.seq_len, model.row_group or 1
    accelerator = devices.is_accelerator(device)
    per_token = model.activation_size() * devices.compute_dtype(device, settings.precision).itemsize
    free = 0.7 * memory - state if accelerator else 0.9 * memory - state
    recompute = settings.recompute or ("none" if per_token * seq_len * group <= free else "all")
    if recompute != "none":  # one block's activations, and each block's input
        per_token = int(per_token * min(1.0, 0.1 + 1 / max(1, len(model.blocks()))))
    if state + per_token * seq_len * group > memory:
        raise SettingsError(
            f"This run needs at least {(state + per_token * seq_len * group) / 2**30:.1f} GB a rank, and there are "
            f"{memory / 2**30:.1f} GB. On a laptop take a small preset (quick, moe-laptop, encoder-laptop); "
            "otherwise shard it with --layout.shard, or lower --seq-len."
        )
    if settings.micro_rows is not None:
        return Microbatching(settings.micro_rows, None, not accelerator, recompute)

    def tokens_for(workers: int) -> int:
        wanted = max(CPU_ACTIVATION_BYTES, 8 * model.parameter_count())
        return max(256, int((free if accelerator else min(free / workers, wanted)) / per_token))

    def rows_for(workers: int) -> int:
        return max(1, tokens_for(workers) // (seq_len * group)) * group

    # Ranks that compute together need equal numbers of microbatches, which documents would not give.
    on_its_own = not accelerator and settings.layout.degree == 1
    if on_its_own and tokens_for(1) < seq_len and model.row_group is None:
        return Microbatching(1, tokens_for(1), True, recompute)
    if recompute == "none" and can_work_side_by_side(model, settings, device):
        groups = math.ceil(settings.batch_rows / group / settings.ranks)
        layer_values = seq_len * model.activation_size() / max(1, len(model.blocks()))
        # The most workers that have even shares of the cores, nearly even shares of the rows, and enough to do.
        for workers in (n for n in range(cores, 1, -1) if cores % n == 0):
            turns = math.ceil(groups * group / workers / rows_for(workers))
            rows = math.ceil(groups / workers / turns) * group
            busy = groups * group >= 0.85 * workers * turns * rows and rows * layer_values >= workers * WORKER_VALUES
            if busy and workers * (SPARE_GRADIENT_BYTES + rows * seq_len * per_token) <= free:
                return Microbatching(rows, workers=workers)
    return Microbatching(rows_for(1), None, not accelerator, recompute)


def can_work_side_by_side(model: Model, settings: ShapedSettings, device: torch.device) -> bool:
    gradients = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    plain = settings.layout.degree == 1 and not (settings.compile or settings.optim.offload)
    return model.stateless and plain and gradients <= SPARE_GRADIENT_BYTES and not devices.is_accelerator(device)
