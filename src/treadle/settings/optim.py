"""The optimizer and its schedule."""

from dataclasses import dataclass
from typing import Annotated, Literal

from treadle.settings.values import Amount, Count, Decay, Proportion, Range, Size

# Beyond these limits an update is not finite in float32, whatever the gradient.
Rate = Annotated[float, Range(0, 1e30)]
Epsilon = Annotated[float, Range(1e-37)]

RATES = ("lr", "adam_lr", "embed_lr", "head_lr", "expert_lr", "adapter_lr")


@dataclass(frozen=True, kw_only=True)
class OptimSettings:
    """Parameters are grouped by role. A rate that is not given scales with lr."""

    name: Literal["adamw", "muon", "muonh", "adamh"] = "adamw"
    """What updates the hidden matrices; the rest take Adam. The H keeps each matrix's norm."""
    lr: Rate | None = None
    """Peak rate of the hidden matrices."""
    adam_lr: Rate | None = None
    """Of gains, biases, gates and scalars, and of every role below that has no rate of its own."""
    embed_lr: Rate | None = None
    """Of the embeddings."""
    head_lr: Rate | None = None
    """Of the output head. Under muonh and adamh it follows lr."""
    expert_lr: Rate | None = None
    """Of routed and shared experts. It follows lr."""
    adapter_lr: Rate | None = None
    """Of LoRA matrices. Under adamw it follows lr."""
    beta1: Decay = 0.9
    """Decay of Adam's first moment."""
    beta2: Decay = 0.95
    """Decay of Adam's second moment."""
    eps: Epsilon = 1e-8
    """Added to Adam's denominator."""
    weight_decay: Annotated[float, Range(0, 1000)] = 0.0
    """Decoupled, on every parameter of two or more dimensions, embeddings included."""
    clip: Amount | None = 1.0
    """The largest global gradient norm; None is off."""
    momentum: Decay = 0.95
    """Muon's."""
    momentum_start: Proportion = 0.85
    """Where Muon's momentum begins, if it warms up."""
    momentum_warmup: Count = 0
    """Steps over which it does."""
    nesterov: bool = True
    """Muon looks one step ahead."""
    ns_steps: Size = 5
    """Newton-Schulz rounds."""
    ns_coefficients: tuple[tuple[float, float, float], ...] = ()
    """A B C for each round; the last repeats. Default: Muon's own, or MuonH's five."""
    ns_eps: Epsilon = 1e-8
    """Added to a matrix's norm before the iteration."""
    ns_dtype: Literal["float32", "bfloat16"] | None = None
    """Default: bfloat16 on CUDA, else float32."""
    offload: bool = False
    """Keep fp32 master weights, gradient sums and optimizer state in host memory."""


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    """One factor on every rate: warm-up, plateau, decay. Where a default has steps and a fraction, the less holds."""

    warmup_steps: Count | None = None
    """Length of the warm-up."""
    warmup_fraction: Proportion | None = None
    """The same, as a share of the run."""
    warmup_from_zero: bool = False
    """Step s of W has factor s/W, not (s + 1)/W."""
    decay: Literal["cosine", "linear"] = "cosine"
    """Shape of the decay."""
    decay_steps: Count | None = None
    """The decay covers this many last steps. Default: all after the warm-up."""
    decay_fraction: Proportion | None = None
    """The same, as a share of the run."""
    floor: Proportion = 0.1
    """The factor at the end."""
