"""`moe`: a mixture of experts, balanced by quantiles and trained with MuonH."""

from dataclasses import dataclass, field
from typing import Literal

from treadle.models.moe.config import MoeModelSettings
from treadle.recipes.pretrain.settings import TextSettings
from treadle.settings.optim import OptimSettings, ScheduleSettings
from treadle.settings.run import WatchSettings
from treadle.settings.values import Amount, Hidden, Proportion, Size, changed

LLAMA3_TOKENIZER = "marin-community/marin-tokenizer"
"""Llama 3's vocabulary, from a repository that needs no account."""


@dataclass(frozen=True, kw_only=True)
class HeuristicSettings:
    """The scaling rules by which --budget derives a run from the hidden size. A step has t tokens, and the run has
    n."""

    depth_base: Amount = 55.0
    """The number of layers is hidden size / (depth_base + depth_slope * log2(hidden size))."""
    depth_slope: Amount = 4.0
    """The slope in the formula of --heuristic.depth-base."""
    target_steps: Size = 16384
    """The batch size is the smallest power of two that ends the run within this many steps."""
    min_rows: Size = 32
    """The smallest batch size, in sequences."""
    lr_scale: Amount = 0.06602
    """Adam's learning rate is lr_scale * n ** lr_tokens_power * hidden size ** lr_width_power * sqrt(t)."""
    lr_tokens_power: float = -0.395
    """The exponent of the run's tokens in the formula of --heuristic.lr-scale."""
    lr_width_power: float = -0.150
    """The exponent of the hidden size in the formula of --heuristic.lr-scale."""
    lr_ratio: Amount = 13 / 3
    """The ratio of --optim.lr to --optim.adam-lr."""
    max_lr: Amount = 0.05
    """The upper limit of both learning rates."""
    beta1: Proportion = 0.9062
    """Adam's beta1, which is the same at every size."""
    beta2_base: Proportion = 0.999
    """Adam's beta2 is beta2_base ** (t / beta2_tokens)."""
    beta2_tokens: Size = 131072
    """The number of tokens in the formula of --heuristic.beta2-base."""
    beta2_range: tuple[Proportion, Proportion] = (0.95, 0.9999)
    """The lower and upper limit of Adam's beta2."""
    eps_scale: Amount = 9.676e-18
    """Adam's epsilon is eps_scale * sqrt(n / t)."""


@dataclass(frozen=True, kw_only=True)
class MoeSettings(TextSettings):
    recipe: Hidden[str] = "moe"
    model: MoeModelSettings = field(default_factory=MoeModelSettings)
    budget: Amount | None = None
    """Compute budget, in training FLOPs without the output head. The depth, batch size, steps and learning rates that
    you do not give are derived from it."""
    heuristic: HeuristicSettings = field(default_factory=HeuristicSettings)
    lr_defaults: Literal["large-model", "small-model"] = "large-model"
    """Which set of default learning rates to use when there is no --budget. Those for a small model are higher."""
    isolate_documents: bool = True
    seq_len: Size | None = 8192
    eval_rows: Size | None = 4096
    optim: OptimSettings = field(default_factory=lambda: OptimSettings(name="muonh", clip=None))
    schedule: ScheduleSettings = field(
        default_factory=lambda: ScheduleSettings(
            warmup_fraction=0.01, warmup_from_zero=True, decay="linear", floor=0.05
        )
    )
    watch: WatchSettings = field(default_factory=lambda: WatchSettings(every=10))


def _shape(width: int, layers: int, heads: int, key_heads: int, routed: int, shared: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "moe_intermediate_size": routed,
        "shared_expert_intermediate_size": shared,
    }


def _baseline(budget: float, shape: dict[str, int], rows: int, steps: int) -> MoeSettings:
    """Marin's published runs, with the settings that they had at the time."""
    model = shape | {"pko": True, "long_rope": True, "z_loss_weight": 0}
    run = {"budget": budget, "seq_len": 4096, "batch_rows": rows, "steps": steps, "schedule.floor": 0}
    return changed(MoeSettings(), {"model": model, **run})


_SNOWBALL = {"model": _shape(2560, 26, 20, 5, 1280, 2560), "model.qk_mult": 1.5703, "budget": 1e21, "batch_rows": 256}
_SCALE_TEST = {
    "model": _shape(3072, 48, 24, 6, 1536, 1536) | {"num_experts": 128},
    "seq_len": 2048,
    "batch_rows": 256,
    "steps": 50,
    "optim": {"name": "adamw", "weight_decay": 0.1},
    "schedule": {"warmup_steps": 10, "warmup_fraction": 0.2, "decay": "cosine", "floor": 0.1},
}
_LAPTOP = {
    "model": _shape(128, 4, 4, 2, 64, 128),
    "model.vocab_size": 2048,
    "model.num_experts": 16,
    "model.num_experts_per_tok": 2,
    "model.gated_norm_rank": 8,
    "model.sliding_window": 64,
    "model.pko": True,
    "seq_len": 128,
    "batch_rows": 16,
    "steps": 1000,
    "eval_every": 0,
    "watch.every": 0,
    "lr_defaults": "small-model",
    "optim": {"beta1": 0.8, "beta2": 0.98, "eps": 1e-12},
}

MOE_PRESETS = {
    "moe": MoeSettings(),
    "moe-laptop": changed(MoeSettings(), _LAPTOP),
    "moe-d512": _baseline(3.82e17, _shape(512, 6, 4, 1, 256, 512), 32, 10_980),
    "moe-d768": _baseline(2.81e18, _shape(768, 8, 6, 1, 384, 768), 64, 16_875),
    "moe-d1024": _baseline(1.16e19, _shape(1024, 11, 8, 2, 512, 1024), 128, 16_080),
    "moe-d1280": _baseline(3.46e19, _shape(1280, 13, 10, 2, 640, 1280), 256, 14_325),
    "moe-snowball": changed(MoeSettings(), _SNOWBALL),
    "moe-scale-test": changed(MoeSettings(), _SCALE_TEST),
}
