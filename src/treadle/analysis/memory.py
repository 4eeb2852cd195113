"""A rank's memory at the peak of a step. Weights, gradients and state are exact; the rest is a formula."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from treadle.job import Job
from treadle.models.parameters import Role, specs
from treadle.ops import device as devices
from treadle.ops.attention import BLOCKED_LENGTHS
from treadle.ops.cpu.blocked_attention import BLOCK
from treadle.ops.loss import chunks
from treadle.optim.rules import STACK_VALUES, Muon, Rule
from treadle.parallel.grid import Grid
from treadle.parallel.microbatch import Microbatching
from treadle.settings.layout import LayoutSettings
from treadle.settings.run import Settings


@dataclass(frozen=True)
class Sizes:
    """What is the same under every layout, worked out once."""

    job: Job
    device: torch.device
    precision: str | None

    @cached_property
    def value(self) -> int:
        """Bytes of a value in the forward pass."""
        return devices.compute_dtype(self.device, self.precision).itemsize

    @cached_property
    def rules(self) -> dict[nn.Parameter, Rule]:
        """Of the parameters that are trained."""
        roles, named = specs(self.job.model), self.job.model.named_parameters()
        return {p: self.job.optimizer.rule(roles[name].role) for name, p in named if p.requires_grad}

    @cached_property
    def routed(self) -> set[nn.Parameter]:
        roles, named = specs(self.job.model), self.job.model.named_parameters()
        return {p for name, p in named if roles[name].role is Role.EXPERT and p.ndim == 3}

    @cached_property
    def chosen_experts(self) -> float:
        resting = self.job.model.parameter_count() - self.job.model.active_parameter_count()
        return (1 - resting / sum(p.numel() for p in self.routed)) * len(next(iter(self.routed)))

    @cached_property
    def layer_activations(self) -> float:
        """Values that one token leaves in one layer for the backward pass."""
        model, length, keys = self.job.model, self.job.seq_len, 0.0
        config = getattr(model, "config", None)
        # On a CPU, short or windowed causal attention keeps its weights, where other kernels recompute them.
        if config is not None and hasattr(config, "window") and not devices.is_accelerator(self.device):
            reaches = [min(config.window(layer) or length, length) for layer in range(config.num_hidden_layers)]
            kept = [reach for reach in reaches if reach < length or length in BLOCKED_LENGTHS]
            keys = config.num_attention_heads * sum(reach - reach**2 / (2 * length) + BLOCK / 2 for reach in kept)
        return (model.activation_size() + keys) / max(1, len(model.blocks()))

    @cached_property
    def layer_casts(self) -> int:
        """Bytes of the narrow copies of its weights that a layer keeps under autocast. Experts are cast anew."""
        block = [p for first in self.job.model.blocks()[:1] for p in first.parameters() if p.requires_grad]
        return self.value * sum(p.numel() for p in block if p not in self.routed) * (self.value < 4)

    def ranks_visited(self, layout: LayoutSettings) -> float:
        """How many ranks of an expert group a token goes to, its own counted, if routing is even."""
        if layout.expert == 1 or layout.transport == "ring":
            return layout.expert
        return layout.expert * (1 - (1 - 1 / layout.expert) ** self.chosen_experts)


def rank_memory(
    sizes: Sizes, settings: Settings, grid: Grid, micro: Microbatching, microbatches: tuple[int, int], rank: int
) -> dict[str, int]:
    """Bytes of tensors on the device, by use."""
    held = grid.held(rank)
    trained = {p: sizes.rules[p] for p in held if p in sizes.rules}
    values = sum(held[p] for p in trained)
    uses = {
        "weights": 4 * values + sizes.value * (sum(held.values()) - values),
        "gradients": 4 * values * micro.workers,
        "optimizer": 4 * sum(held[p] * len(rule.slots) for p, rule in trained.items()),
        "ema": 4 * values * (settings.ema is not None),
    }
    # Newton-Schulz works on a stack of like matrices, of which it holds about five copies.
    shapes = Counter((p.shape, held[p]) for p, rule in trained.items() if isinstance(rule, Muon))
    stack = max((min(n, max(1, STACK_VALUES // s.numel())) * own for (s, own), n in shapes.items()), default=0)
    if settings.optim.offload and devices.is_accelerator(sizes.device):
        uses, stack = dict.fromkeys(uses, 0), 0
        uses |= {"weights": sizes.value * sum(held.values()), "gradients": sizes.value * values}
    elif settings.optim.offload:  # the host is this device, so masters and sums come on top
        uses["optimizer"] += 8 * values
    passes = _passes(sizes, grid, micro, microbatches, rank, held)
    # A GPU reuses the passes' memory for the update. A CPU's heap has it in pieces too small for that.
    reused = sum(passes.values()) * devices.is_accelerator(sizes.device)
    return uses | passes | {"update": max(0, stack * (8 + 3 * sizes.value) - reused)}


def _passes(
    sizes: Sizes,
    grid: Grid,
    micro: Microbatching,
    microbatches: tuple[int, int],
    rank: int,
    held: dict[nn.Parameter, int],
) -> dict[str, int]:
    """At the worst of three moments: in the loss, going back through the first layer after it, and at the end."""
    (count, rows), layout, head = microbatches, grid.layout, sizes.job.model.head()
    tokens, (vocabulary, width) = rows * sizes.job.seq_len, head.weight.shape
    arrived = tokens * width * sizes.value * sizes.ranks_visited(layout) * (layout.expert > 1)
    layer = tokens * sizes.value * sizes.layer_activations + sizes.layer_casts + arrived
    sorting = 0.0
    if sizes.routed and devices.is_accelerator(sizes.device):
        # There each choice of each token that arrives has a row, even if its expert is on another rank.
        choices, inner = tokens * sizes.chosen_experts, next(iter(sizes.routed)).shape[1:].numel() // width
        layer += choices * (sizes.ranks_visited(layout) - 1) * 2 * inner * sizes.value
        sorting = choices * sizes.ranks_visited(layout) * 3 * (width + inner) * sizes.value
    inputs = tokens * width * 4
    kept = {"none": layer, "all": inputs, "keep-dispatch": inputs + 2 * arrived}[micro.recompute]
    # A stage holds a microbatch until it has been through all later stages and back,
    in_flight = {stage: min(count, layout.stages - stage) for stage in grid.stages(rank)}
    if layout.schedule == "zero-bubble" and micro.recompute == "none":  # or until its weight gradients are taken
        in_flight = dict.fromkeys(in_flight, min(count, layout.stages))
    activations = kept * sum(n * max(1, grid.layers[stage]) for stage, n in in_flight.items())
    loss = 0
    if layout.stages - 1 in in_flight:
        like = torch.empty(1, device="meta" if devices.is_accelerator(sizes.device) else "cpu")
        logits = min(tokens, next(chunks(like, head)).stop) * vocabulary
        # The head's gradient is taken with the loss, kept, and scaled into a copy.
        gradients = 4 * head.weight.numel() * head.weight.requires_grad * (1 + in_flight[layout.stages - 1])
        loss = logits * (4 + sizes.value) + 3 * inputs + gradients
    ends = block = stages = 0
    if layout.shard > 1 and layout.pipeline > 1:  # its stages stay whole for the step, and so do their gradients
        stages = 2 * 4 * layout.shard * sum(held.values())
    elif layout.shard > 1:
        blocks = [4 * layout.shard * sum(held[p] for p in one.parameters()) for one in sizes.job.model.blocks()]
        ends, block = 4 * layout.shard * sum(held.values()) - sum(blocks), max(blocks)
    # Going back, there are the layer in hand, its gradients, the next one arriving and the last one's leaving.
    working = layer * (1 if micro.recompute != "none" else 0.25) + sorting
    moments = [(activations, loss, ends + block), (activations + working, 0, 1.5 * ends + 4 * block), (0, 0, 3 * ends)]
    activations, loss, gathered = map(round, max(moments, key=sum))
    return {"activations": activations * micro.workers, "loss": loss * micro.workers, "gathered": gathered + stages}
