"""A rank's memory at the peak of a step. Weights, gradients and state are exact; the rest is a formula."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from treadle.analysis.post_training import PostTrainingCosts
from treadle.job import Job
from treadle.models.parameters import Role, specs
from treadle.ops import device as devices
from treadle.ops.attention import BLOCKED_LENGTHS
from treadle.ops.cpu import compiled
from treadle.ops.cpu.blocked_attention import BLOCK
from treadle.ops.loss import chunks
from treadle.optim.rules import STACK_VALUES, Muon, Rule
from treadle.parallel.grid import Grid
from treadle.parallel.microbatch import Microbatching
from treadle.settings.layout import LayoutSettings
from treadle.settings.run import Settings

FP32_BYTES = 4


@dataclass(frozen=True)
class Sizes:
    """What is the same under every layout, worked out once."""

    job: Job
    device: torch.device
    precision: str | None

    @property
    def on_accelerator(self) -> bool:
        return devices.is_accelerator(self.device)

    @cached_property
    def post_training(self) -> PostTrainingCosts:
        return PostTrainingCosts(self.job)

    @cached_property
    def value_bytes(self) -> int:
        """Of one value in the forward pass."""
        return devices.compute_dtype(self.device, self.precision).itemsize

    @property
    def held_bytes(self) -> int:
        """Of one value of a weight that is frozen or gathered. A CPU keeps those in fp32."""
        return self.value_bytes if self.on_accelerator else FP32_BYTES

    @cached_property
    def rules(self) -> dict[nn.Parameter, Rule]:
        """Of the parameters that are trained."""
        parameter_specs = specs(self.job.model)
        rules = {}
        for name, parameter in self.job.model.named_parameters():
            if parameter.requires_grad:
                rules[parameter] = self.job.optimizer.rule(parameter_specs[name].role)
        return rules

    @cached_property
    def routed(self) -> set[nn.Parameter]:
        """The stacked weights of the routed experts, each with an expert along its first axis."""
        parameter_specs = specs(self.job.model)
        stacks = set()
        for name, parameter in self.job.model.named_parameters():
            if parameter_specs[name].role is Role.EXPERT and parameter.ndim == 3:
                stacks.add(parameter)
        return stacks

    @cached_property
    def expert_stack_shape(self) -> torch.Size:
        return next(iter(self.routed)).shape

    @cached_property
    def chosen_experts(self) -> float:
        """How many experts a token goes to."""
        inactive = self.job.model.parameter_count() - self.job.model.active_parameter_count()
        active_share = 1 - inactive / sum(stack.numel() for stack in self.routed)
        return active_share * self.expert_stack_shape[0]

    @cached_property
    def layer_activations(self) -> float:
        """Values that one token leaves in one layer for the backward pass."""
        model = self.job.model
        return (model.activation_size() + self._saved_attention_probs()) / max(1, len(model.blocks()))

    @cached_property
    def cpu_casts(self) -> int:
        """Bytes of the bf16 copies of its matrices that a CPU keeps for a step. Small experts stay in fp32."""
        if self.value_bytes >= FP32_BYTES or self.on_accelerator:
            return 0
        never_cast = self.routed | self.packed.keys()
        values = sum(parameter.numel() for parameter in self.job.model.parameters() if parameter not in never_cast)
        return self.value_bytes * values

    @cached_property
    def packed(self) -> dict[nn.Parameter, int]:
        """The parameters that are the bytes of a quantized matrix, and how many values each stands for."""
        model = self.job.model
        packings = {name: spec.packing for name, spec in specs(model).items()}
        return {model.get_parameter(name): packing.shape.numel() for name, packing in packings.items() if packing}

    def ranks_visited(self, layout: LayoutSettings) -> float:
        """How many ranks of an expert group a token goes to, its own counted, if routing is even."""
        if layout.expert == 1 or layout.transport == "ring":
            return layout.expert
        return layout.expert * (1 - (1 - 1 / layout.expert) ** self.chosen_experts)

    def _saved_attention_probs(self) -> float:
        """For a token, over all layers. Only a CPU without the kernels keeps them, for short rows and windows."""
        config = getattr(self.job.model, "config", None)
        if config is None or not hasattr(config, "window") or self.on_accelerator or compiled.available():
            return 0.0
        seq_len = self.job.seq_len
        keys_by_layer = []
        for layer in range(len(self.job.model.blocks())):
            window = min(config.window(layer) or seq_len, seq_len)
            if window < seq_len or seq_len in BLOCKED_LENGTHS:
                # The mean over a row, whose first tokens see less than a window. Keys come in whole blocks.
                keys_by_layer.append(window - window**2 / (2 * seq_len) + BLOCK / 2)
        return config.num_attention_heads * sum(keys_by_layer)


def rank_memory(
    sizes: Sizes, settings: Settings, grid: Grid, micro: Microbatching, microbatches: tuple[int, int], rank: int
) -> dict[str, int]:
    """Bytes of tensors on the device, by use. `microbatches` is their count and their rows."""
    local_sizes = grid.held(rank)
    trained = {parameter: size for parameter, size in local_sizes.items() if parameter in sizes.rules}
    trained_values = sum(trained.values())
    packed_bytes = sum(size for parameter, size in local_sizes.items() if parameter in sizes.packed)
    frozen_values = sum(local_sizes.values()) - trained_values - packed_bytes

    if settings.optim.offload and sizes.on_accelerator:  # the host keeps the rest, and makes the update
        state = {
            "weights": sizes.value_bytes * (trained_values + frozen_values),
            "gradients": sizes.value_bytes * trained_values,
            "optimizer": 0,
            "ema": 0,
        }
        update = 0
    else:
        slot_values = sum(size * len(sizes.rules[parameter].slots) for parameter, size in trained.items())
        held_bytes = sizes.held_bytes
        weights = FP32_BYTES * trained_values + held_bytes * frozen_values
        if held_bytes < FP32_BYTES and grid.layout.shard == 1 and micro.recomputed_share < 1:
            weights += held_bytes * trained_values  # the step's cast
        if grid.layout.shard == 1:  # otherwise each cast is dropped after its product
            weights += sizes.cpu_casts // grid.layout.degree
        state = {
            "weights": weights,
            "gradients": FP32_BYTES * trained_values * micro.workers,
            "optimizer": FP32_BYTES * slot_values,
            "ema": 0 if settings.ema is None else FP32_BYTES * trained_values,
        }
        if settings.optim.offload:  # the host is this device, so master weights and gradient sums come on top
            state["optimizer"] += 2 * FP32_BYTES * trained_values
        update = _muon_bytes(sizes, trained)

    state["weights"] += packed_bytes

    passes = _pass_memory(sizes, grid, micro, microbatches, rank, local_sizes)
    if sizes.packed:  # one matrix at a time, for its product
        passes["dequantized"] = sizes.value_bytes * max(sizes.packed.values()) * micro.workers
    # A GPU reuses the passes' memory for the update. A CPU's heap has it in pieces too small for that.
    if sizes.on_accelerator:
        update = max(0, update - sum(passes.values()))
    return state | passes | {"update": update}


def _muon_bytes(sizes: Sizes, trained: Mapping[nn.Parameter, int]) -> int:
    """Newton-Schulz works on a stack of like matrices, of which it holds about five copies."""
    counts: Counter[tuple[torch.Size, int]] = Counter()
    for parameter, local_size in trained.items():
        if isinstance(sizes.rules[parameter], Muon):
            counts[parameter.shape, local_size] += 1
    largest_stack = 0
    for (shape, local_size), count in counts.items():
        most_at_once = max(1, STACK_VALUES // shape.numel())
        largest_stack = max(largest_stack, min(count, most_at_once) * local_size)
    return largest_stack * (2 * FP32_BYTES + 3 * sizes.value_bytes)


def _pass_memory(
    sizes: Sizes,
    grid: Grid,
    micro: Microbatching,
    microbatches: tuple[int, int],
    rank: int,
    local_sizes: Mapping[nn.Parameter, int],
) -> dict[str, int]:
    """What the forward and backward passes add, at the worst of three moments."""
    count, rows = microbatches
    layout = grid.layout
    tokens = rows * sizes.job.seq_len
    layer = _layer_bytes(sizes, layout, tokens)
    in_flight = _microbatches_in_flight(grid, micro, count, rank)

    if micro.recompute == "none":
        saved_a_layer = layer.activations
        backward_work = 0.25 * layer.activations + layer.sorting
    else:
        saved_a_layer = layer.inputs
        if micro.recompute == "keep-dispatch":
            saved_a_layer += 2 * layer.dispatched
        saved_a_layer += micro.kept_share * (layer.activations - saved_a_layer)
        backward_work = layer.activations + layer.sorting
    saved_layers = sum(waiting * max(1, grid.layers[stage]) for stage, waiting in in_flight.items())
    saved = saved_a_layer * saved_layers

    loss = 0
    last_stage = layout.stages - 1
    if last_stage in in_flight:
        loss = _loss_bytes(sizes, tokens, in_flight[last_stage])

    # Sharded weights that are gathered whole: those outside the blocks, the largest block, or whole stages.
    ends = 0
    block = 0
    stages = 0
    if layout.shard > 1:
        gathered_a_value = sizes.held_bytes * layout.shard
        whole = gathered_a_value * sum(local_sizes.values())
        if layout.pipeline > 1:  # its stages stay whole for the step, and so do their gradients
            stages = 2 * whole
        else:
            blocks = []
            for module in sizes.job.model.blocks():
                blocks.append(gathered_a_value * sum(local_sizes[parameter] for parameter in module.parameters()))
            ends = whole - sum(blocks)
            block = max(blocks)

    # Each is (activations, loss, gathered weights).
    in_the_loss = (saved, loss, ends + block)
    # Going back, there are the layer in hand, its gradients, the next one arriving and the last one's leaving.
    leaving = FP32_BYTES / sizes.held_bytes  # gradients are added up in fp32
    in_the_last_layer = (saved + backward_work, 0, 1.5 * ends + (3 + leaving) * block)
    at_the_end = (0, 0, (2 + leaving) * ends)
    activations, loss, gathered = map(round, max([in_the_loss, in_the_last_layer, at_the_end], key=sum))
    return {"activations": activations * micro.workers, "loss": loss * micro.workers, "gathered": gathered + stages}


@dataclass(frozen=True)
class _LayerBytes:
    """Of one microbatch in one layer."""

    inputs: float
    dispatched: float
    """Tokens that arrive from the ranks of an expert group."""
    activations: float
    """All that it keeps for the backward pass, unless it is recomputed."""
    sorting: float
    """Temporaries of sorting tokens by expert."""


def _layer_bytes(sizes: Sizes, layout: LayoutSettings, tokens: int) -> _LayerBytes:
    width = sizes.job.model.head().weight.shape[1]
    ranks_visited = sizes.ranks_visited(layout)
    dispatched = 0.0
    if layout.expert > 1:
        dispatched = tokens * width * sizes.value_bytes * ranks_visited
    activations = tokens * sizes.value_bytes * sizes.layer_activations + dispatched
    sorting = 0.0
    if sizes.routed and sizes.on_accelerator:
        # There each choice of each token that arrives has a row, even if its expert is on another rank.
        choices = tokens * sizes.chosen_experts
        expert_width = sizes.expert_stack_shape[1:].numel() // width
        activations += choices * (ranks_visited - 1) * 2 * expert_width * sizes.value_bytes
        sorting = choices * ranks_visited * 3 * (width + expert_width) * sizes.value_bytes
    return _LayerBytes(tokens * width * FP32_BYTES, dispatched, activations, sorting)


def _microbatches_in_flight(grid: Grid, micro: Microbatching, count: int, rank: int) -> dict[int, int]:
    """By stage of this rank."""
    layout = grid.layout
    in_flight = {}
    for stage in grid.stages(rank):
        if layout.schedule == "zero-bubble" and micro.recompute == "none":
            # A stage holds a microbatch until its weight gradients are taken, which this schedule puts off.
            in_flight[stage] = min(count, layout.stages)
        else:
            # A stage holds a microbatch until it has been through all later stages and back.
            in_flight[stage] = min(count, layout.stages - stage)
    return in_flight


def _loss_bytes(sizes: Sizes, tokens: int, in_flight: int) -> int:
    head = sizes.job.model.head()
    vocab_size, width = head.weight.shape
    # The size of a chunk depends on the device. A meta tensor stands in for one on an accelerator.
    hidden = torch.empty(1, device="meta" if sizes.on_accelerator else "cpu")
    chunk_tokens = min(tokens, next(chunks(hidden, head)).stop)
    total = chunk_tokens * vocab_size * (FP32_BYTES + sizes.value_bytes)  # the logits
    total += 3 * tokens * width * FP32_BYTES  # the hidden states and their gradients
    if head.weight.requires_grad:  # its gradient is taken with the loss, kept, and scaled into a copy
        total += FP32_BYTES * head.weight.numel() * (1 + in_flight)
    return total
