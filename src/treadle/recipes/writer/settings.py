"""`writer`: weights that act only on written tokens, beside a frozen reader (--init)."""

from dataclasses import dataclass, field
from typing import Literal

from treadle.models.writer.config import PromptFormat
from treadle.settings.optim import OptimSettings, ScheduleSettings
from treadle.settings.run import Settings
from treadle.settings.values import Amount, Count, Hidden, Proportion, Size

GROUP_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class WriterSettings(Settings):
    recipe: Hidden[str] = "writer"

    base: str | None = None
    """The base model from which the reader was fine-tuned. The writer's MLPs start as copies of its MLPs. Default: the
    reader."""
    writer_rank: Count = 32
    """LoRA rank of the writer's attention projections. 0 leaves that LoRA out."""
    writer_alpha: Amount | None = None
    """LoRA alpha of the writer's attention projections. The update is scaled by alpha / rank. Default: twice the
    rank."""
    kl_base: Amount = 0.0
    """Weight of a KL penalty towards the base model. It is KL(base || model) at the target tokens, and 0.5 is usual.
    Above 0, the base model stays in memory."""
    item_layout: PromptFormat = "plain"
    """The prompt format. plain joins context, prompt and target as they are, and chat puts them in the reader's chat
    template."""
    max_item_tokens: Size | None = None
    """Drop a question if it is longer than this many tokens with its context and answer. Default: the reader's context
    length, or --seq-len if you give it."""
    val_limit: Size | None = None
    """Evaluate on only the first N records of each source."""

    holdout: Proportion = 0.1
    """The fraction of the contexts that is held out for validation, if neither --eval-data nor the data's splits say
    which."""
    epochs: Amount | None = 2.0
    """Length of the run, in epochs. It may be a fraction."""
    seq_len: Size | None = GROUP_TOKENS
    """The token budget of one group of records. A group costs its records times the longest context, plus its questions
    times the longest prompt and target."""
    batch_rows: Size | None = 4
    """Global batch size, in groups of records. It is the total over all devices."""
    optim: OptimSettings = field(default_factory=lambda: OptimSettings(beta2=0.999, offload=None))
    schedule: ScheduleSettings = field(default_factory=lambda: ScheduleSettings(warmup_steps=20, warmup_fraction=0.2))
    patience: Size | None = 4
    """Early stopping: stop after this many evaluations without improvement. The best step is saved as the final
    model."""
    eval_every: Count = 50
    """Evaluate every this many steps. With 0, only the start and the end are evaluated."""
    save_every: Count = 50
    """Save a checkpoint every this many steps. Unless you give it, it follows --eval-every."""
    log_every: Count = 10
    """Write the training metrics to metrics.jsonl every this many steps."""
    recompute: Literal["none", "all", "keep-dispatch"] | None = "all"
    """Activation checkpointing (gradient checkpointing), which saves memory by running each block again in the backward
    pass. With none, each question keeps a copy of its context's state."""
    compile: bool | None = False
    """Compile the blocks with torch.compile. It is off because each group of records has a different shape."""

    FREE_ON_RESUME = Settings.FREE_ON_RESUME | {"base"}  # compared by content


PRESETS = {"writer": WriterSettings()}
