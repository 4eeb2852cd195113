"""How many bytes a rank needs for weights, optimizer state, activations and batches. Nothing is measured."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from treadle.errors import SettingsError
from treadle.models.base import Model
from treadle.models.shapes import kernel_shapes
from treadle.ops import device as devices
from treadle.parallel.grid import Grid
from treadle.settings.run import ShapedSettings

LARGEST_STATE_SHARE = 0.5
"""Weights, gradients and optimizer state that would take more of a GPU's memory are offloaded by default."""
BATCH_BYTES_PER_TOKEN = 20
"""At the least: a token, its target and its weight."""


def check_step_fits(settings: ShapedSettings, ranks: int, local_ranks: int) -> None:
    """Refuse a batch that the host cannot hold. A rank holds all its rows of a step, and those of the next one."""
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


def cast_bytes(model: Model, settings: ShapedSettings, device: torch.device) -> int:
    """The size of the half-precision copy of the trained weights that an accelerator keeps during a step."""
    dtype = devices.compute_dtype(device, settings.precision)
    keeps_copy = settings.layout.shard == 1 and not settings.optim.offload
    if dtype == torch.float32 or not keeps_copy or not devices.is_accelerator(device):
        return 0
    return dtype.itemsize * Grid(settings.layout, settings.layout.degree, model).share().trained


def activation_bytes(model: Model, settings: ShapedSettings, device: torch.device) -> int:
    """What one token leaves for the backward pass, without recomputation."""
    total = model.activation_size() * devices.compute_dtype(device, settings.precision).itemsize
    if devices.keeps_attention_weights(device):
        heads = kernel_shapes(model, settings.seq_len).heads
        total += len(model.blocks()) * (heads + 1) * settings.seq_len * 4  # in fp32, for each head and the mask
    return total
