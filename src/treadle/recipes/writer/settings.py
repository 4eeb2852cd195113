"""`writer`: weights that act only on written tokens, beside a frozen reader (--init)."""

from dataclasses import dataclass, field
from typing import Literal

from treadle.models.writer.config import PromptFormat
from treadle.settings.optim import OptimSettings, ScheduleSettings
from treadle.settings.run import Settings
from treadle.settings.values import Amount, Count, Hidden, Proportion, Size


@dataclass(frozen=True, kw_only=True)
class WriterSettings(Settings):
    recipe: Hidden[str] = "writer"

    base: str | None = None
    """The model that the reader was tuned from. The writer's MLPs start as its. Default: the reader."""
    writer_rank: Count = 32
    """Of the writer's LoRA on the attention projections; 0 leaves it out."""
    writer_alpha: Amount | None = None
    """The LoRA is scaled by alpha / rank. Default: twice the rank."""
    kl_base: Amount = 0.0
    """Weight of KL(base || model) at the targets; 0.5 is usual. Above 0, the base stays in memory."""
    item_layout: PromptFormat = "plain"
    """plain joins context, prompt and target as they are; chat puts them in the reader's chat template."""
    max_item_tokens: Size | None = None
    """Drop a field that is longer than this with its context. Default: the reader's context, or a given --seq-len."""
    val_limit: Size | None = None
    """Evaluate on only the first this many records of each source."""

    holdout: Proportion = 0.1
    """The share of contexts held out, if neither --eval-data nor the records' splits say which."""
    epochs: Amount | None = 2.0
    """The length of the run, in passes over the data."""
    seq_len: Size | None = 4096
    """The most that a group of records may cost: records x longest context + fields x longest prompt and target."""
    batch_rows: Size | None = 4
    """Groups in a step, over all ranks together."""
    optim: OptimSettings = field(default_factory=lambda: OptimSettings(beta2=0.999, offload=True))
    schedule: ScheduleSettings = field(default_factory=lambda: ScheduleSettings(warmup_steps=20, warmup_fraction=0.2))
    patience: Size | None = 4
    """Stop after this many evaluations in a row without a new best. model/ is the best step."""
    eval_every: Count = 50
    """Steps between evaluations; 0 leaves only the first and the last."""
    save_every: Count = 50
    """Steps between checkpoints. Default: one at each evaluation."""
    log_every: Count = 10
    """Steps between lines of metrics.jsonl."""
    recompute: Literal["none", "all", "keep-dispatch"] | None = "all"
    """Run each block again in the backward pass. With none, each field keeps a copy of its context's state."""
    compile: bool | None = False
    """Compile the blocks. Off by default, as each group has a shape of its own."""

    FREE_ON_RESUME = Settings.FREE_ON_RESUME | {"base"}  # compared by content


PRESETS = {"writer": WriterSettings()}
