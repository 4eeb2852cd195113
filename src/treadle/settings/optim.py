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
    """The optimizer. Learning rates that you do not give are scaled along with --optim.lr."""

    name: Literal["adamw", "muon", "muonh", "adamh"] = "adamw"
    """The optimizer. Muon updates the hidden weight matrices, and Adam the other parameters. muonh and adamh are
    variants that keep the norm of each matrix fixed."""
    lr: Rate | None = None
    """Peak learning rate. The rates of the embeddings, output head and norms scale with it, unless you give them."""
    adam_lr: Rate | None = None
    """Learning rate of norms, biases, gates and scalars. The embeddings and the output head also use it if they have no
    rate of their own."""
    embed_lr: Rate | None = None
    """Learning rate of the embeddings."""
    head_lr: Rate | None = None
    """Learning rate of the output head. Under muonh and adamh it follows --optim.lr."""
    expert_lr: Rate | None = None
    """Learning rate of the routed and shared experts. Default: --optim.lr."""
    adapter_lr: Rate | None = None
    """Learning rate of the LoRA matrices. Under adamw it follows --optim.lr."""
    beta1: Decay = 0.9
    """Adam's beta1, the decay of the first moment."""
    beta2: Decay = 0.95
    """Adam's beta2, the decay of the second moment."""
    eps: Epsilon = 1e-8
    """Adam's epsilon, which is added to the denominator."""
    weight_decay: Annotated[float, Range(0, 1000)] = 0.0
    """Decoupled weight decay, as in AdamW. It applies to every matrix, embeddings included, but not to norms or
    biases."""
    clip: Amount | None = 1.0
    """Gradient clipping: the largest global gradient norm. None turns clipping off."""
    momentum: Decay = 0.95
    """Muon's momentum."""
    momentum_start: Proportion = 0.85
    """The value at which Muon's momentum starts, if it has a warmup."""
    momentum_warmup: Count = 0
    """Number of steps over which Muon's momentum warms up."""
    nesterov: bool = True
    """Use Nesterov momentum in Muon."""
    ns_steps: Size = 5
    """Number of Newton-Schulz iterations in Muon."""
    ns_coefficients: tuple[tuple[float, float, float], ...] = ()
    """The three Newton-Schulz coefficients A B C of each iteration. The last three are repeated for further iterations.
    Default: Muon's usual ones, or MuonH's five sets."""
    ns_eps: Epsilon = 1e-8
    """The epsilon that is added to a matrix's norm before the Newton-Schulz iterations."""
    ns_dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of the Newton-Schulz iterations. Default: bfloat16 on CUDA, else float32."""
    offload: bool | None = False
    """CPU offloading: keep the fp32 master weights, accumulated gradients and optimizer state in CPU memory.
    With None, the default of writer, that is done if they would take more than half of a GPU."""


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    """The learning rate schedule: warmup, a constant phase, then decay. If a recipe has both steps and a fraction, the
    shorter applies."""

    warmup_steps: Count | None = None
    """Length of the learning rate warmup, in steps."""
    warmup_fraction: Proportion | None = None
    """Length of the learning rate warmup, as a fraction of the run (the warmup ratio)."""
    warmup_from_zero: bool = False
    """Start the warmup at a learning rate of 0. Step s of W then has s/W of the peak rate, and not (s + 1)/W."""
    decay: Literal["cosine", "linear"] = "cosine"
    """The shape of the learning rate decay."""
    decay_steps: Count | None = None
    """Decay over only this many last steps, as in a warmup-stable-decay schedule. Without this or a fraction, the decay
    starts right after the warmup."""
    decay_fraction: Proportion | None = None
    """Decay over only this last fraction of the run."""
    floor: Proportion = 0.1
    """The final learning rate, as a fraction of the peak. 1 gives a constant learning rate."""
