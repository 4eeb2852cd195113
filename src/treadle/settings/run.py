"""The settings that every recipe takes. None means "work it out": a run's config.toml holds what was chosen."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Literal, cast

import tyro

from treadle.errors import SettingsError
from treadle.redaction import URL_START
from treadle.settings.layout import LayoutSettings
from treadle.settings.mixture import MixtureSettings
from treadle.settings.optim import OptimSettings, ScheduleSettings
from treadle.settings.values import Amount, Count, Decay, Hidden, Proportion, Range, Size

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class WatchSettings:
    """Norms of tensors, logged without changing the run."""

    every: Count = 0
    """Steps between readings; 0 is off."""
    targets: tuple[Literal["gradients", "parameters", "updates", "optimizer", "activations"], ...] = (
        "gradients",
        "parameters",
    )
    """What to measure. Activations give each block's largest output and its RMS, and cost a forward pass."""
    histograms: bool = False
    """Also log how the magnitudes in each tensor are spread."""


@dataclass(frozen=True, kw_only=True)
class ProfileSettings:
    """A trace of some steps, for Perfetto or chrome://tracing."""

    ranks: tuple[Count, ...] = ()
    """The ranks to trace; none by default."""
    start: Count = 5
    """Steps to let pass first."""
    count: Size = 25
    """Steps to trace."""


@dataclass(frozen=True, kw_only=True)
class WandbSettings:
    """A mirror of the metrics on Weights & Biases."""

    project: str | None = None
    """Naming a project turns the mirror on."""
    entity: str | None = None
    """The user or team."""
    group: str | None = None
    """A name under which runs are shown together."""
    tags: tuple[str, ...] = ()
    """Labels for filtering."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: Hidden[str] = ""
    """The recipe or preset whose defaults these settings change."""

    data: tuple[str, ...] = ()
    """Files, folders, globs, URLs or datasets on the Hub. NAME=PATH names a source."""
    eval_data: tuple[str, ...] = ()
    """Evaluation sets, likewise. Without them a part of the data is held out."""
    data_split: str | None = None
    """The split to train on, where the data has splits, or `all`. Default: train."""
    eval_split: str | None = None
    """The split to evaluate on, of --eval-data or else of --data. Default: validation."""
    data_config: str | None = None
    """The configuration of a dataset whose card has several."""
    limit: Size | None = None
    """Train on only the first this many training records of each source."""
    columns: tuple[str, ...] = ()
    """Which field is which, where names do not tell: prompt=src answer=tgt."""
    encoding: str | None = None
    """Of text files that are not UTF-8 and have no byte order mark."""
    skip_bad_records: bool = False
    """Count malformed records and go on, instead of refusing the file."""
    special_tokens: Literal["text", "ids"] = "text"
    """Whether text that spells a special token, such as <|endoftext|>, stays text or is that token."""
    reader_version: Hidden[Literal[1, 2]] = 2
    """1 in a run of treadle 0.1, which keeps all splits of its data, and stops if its records would now differ."""
    holdout: Proportion = 0.05
    """The share held out when there is no --eval-data; 0 turns evaluation off."""
    holdout_by: Literal["content", "position"] = "content"
    """By content, no copy of a held-out record is trained on. Runs of 0.1 split by position, and keep their copies."""
    eval_rows: Size | None = None
    """Evaluate at most this many rows of each set, always the same ones."""
    task: tuple[str, ...] = ()
    """Files of multiple choice or problems, scored at the start and at each evaluation. NAME=PATH names one."""
    reward: tuple[str, ...] = ()
    """How the answers to problems are scored: exact, number, regex:PATTERN or FILE.py:FUNCTION."""
    reward_weights: tuple[float, ...] = ()
    """A weight for each reward. Default: 1."""
    max_tokens: Size = 512
    """The most tokens in the answer to a problem, or in a completion that is drawn to train on."""
    samples: Size = 1
    """Answers to each problem of a task. One is greedy, and more give pass@k."""
    mixture: MixtureSettings = field(default_factory=MixtureSettings)

    init: str | None = None
    """Start from this run, checkpoint, model folder or Hub model."""
    from_: Annotated[str | None, tyro.conf.arg(name="from")] = None
    """Branch from this run or checkpoint: go on with its weights, optimizer state, step and place in the data.
    Its settings are the defaults, and --steps is the new total."""
    fork: Hidden[str | None] = None
    """What a branch has to know of its parent, as JSON. See settings/fork.py."""
    trust_remote_code: bool = False
    """Let the model of --init run Python code of its own."""
    tokenizer: str | None = None
    """bytes, bpe:N (learned from the data), a Hub name or a folder. Default: that of --init, else the recipe's."""
    seed: Count = 0
    """Fixes the initial weights and the order of the data."""
    data_seed: Count | None = None
    """Fixes the order of the data apart from the weights."""

    steps: Annotated[int, Range(1, 10**12)] | None = None
    """The length of the run and of its schedule."""
    epochs: Annotated[float, Range(0, 10**6)] | None = None
    """The same, in passes over the data."""
    tokens: Annotated[float, Range(0, 1e18)] | None = None
    """The same, in tokens."""
    minutes: Amount | None = None
    """The same, in minutes on this machine: a few steps are timed, and the choice is saved."""
    seq_len: Size | None = None
    """Slots in a row."""
    batch_rows: Size | None = None
    """Rows in a step, over all ranks together."""
    batch_schedule: tuple[tuple[Size, Size], ...] = ()
    """Pairs of STEP ROWS: after that many steps, the batch has that many rows."""

    optim: OptimSettings = field(default_factory=OptimSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    ema: Decay | None = None
    """Keep a moving average of the weights with this decay."""
    eval_weights: Literal["live", "ema", "both"] = "both"
    """With --ema, which weights to evaluate."""
    keep_best: bool | None = None
    """Make model/ the step with the lowest held-out loss; with --no-keep-best, the last. By default, a run that repeats
    its data ships its best step if the last is more than 5% worse."""
    best: str | None = None
    """Judge the best step by this figure, such as accuracy, macro_f1 or task/NAME/reward. Implies --keep-best."""
    patience: Size | None = None
    """Stop after this many evaluations in a row without a new best. Implies --keep-best."""
    skip_bad_steps: Count = 0
    """Steps in a row that may be skipped for not being finite."""
    skip_steps: tuple[Size, ...] = ()
    """Pass over the batches of these steps: they make no update, and the other steps keep their batches."""
    skip_spikes: bool = False
    """Likewise pass over a step whose loss or gradient norm is far above its recent range."""

    out: str | None = None
    """The run folder. Default: runs/RECIPE."""
    save: bool = True
    """With --no-save there is no run folder, checkpoint or model: only the figures are printed."""
    checkpoints: str | None = None
    """Keep checkpoints in this folder or bucket URL, not in the run folder."""
    eval_every: Count = 1000
    """Steps between evaluations; 0 leaves only the final one."""
    save_every: Count = 1000
    """Steps between checkpoints; 0 leaves only the final one and those by the clock."""
    save_minutes: Amount = 10
    """Also save when this long has passed without a checkpoint; 0 is off."""
    async_save: bool = False
    """Write checkpoints while training goes on, at the cost of a copy in host memory."""
    keep_last: Size = 2
    """How many of the newest checkpoints to keep."""
    keep_every: Count = 0
    """Also save, and keep for good, every this many steps."""
    keep_steps: tuple[Size, ...] = ()
    """Also save, and keep for good, these steps."""
    log_every: Count = 20
    """Steps between lines of metrics.jsonl."""
    stop_after: Size | None = None
    """Save and exit after this step, leaving the schedule as it is."""
    push_to: str | None = None
    """Upload the model to this Hub repository when the run ends or stops."""
    push_every: Count = 0
    """Also upload it every this many steps, each time under a tag such as step-1000. The Hub stores every upload."""
    tensorboard: bool = False
    """Mirror the metrics into tensorboard/ in the run folder."""
    wandb: WandbSettings = field(default_factory=WandbSettings)
    watch: WatchSettings = field(default_factory=WatchSettings)
    profile: ProfileSettings = field(default_factory=ProfileSettings)
    peak_flops: Amount | None = None
    """A device's peak FLOP/s, for MFU on hardware that treadle does not know."""

    device: Literal["cpu", "cuda", "mps"] | None = None
    """Default: cuda if there is a GPU, else cpu. A Mac's GPU is used only if you ask for mps."""
    precision: Precision | None = None
    """Of the matrix products; trained weights stay in fp32. Default on a GPU: bf16, or fp16 on a T4 or V100.
    On a CPU: bf16 if it has the instructions and the model is at least 256 wide, else fp32."""
    cpu_precision: Hidden[Literal["fp32", "bf16"] | None] = None
    """The precision in which this run last trained on a CPU, and goes on there unless --precision is given."""
    attention: Literal["auto", "plain"] = "auto"
    """With plain, attention always runs on PyTorch's built-in SDPA, which needs no compiler and no Triton."""
    ranks: Size = 1
    """Start this many local processes through torchrun."""
    max_restarts: Count = 0
    """With --ranks: how often to go on from the last checkpoint after a process dies."""
    layout: LayoutSettings = field(default_factory=LayoutSettings)
    micro_rows: Size | None = None
    """Rows in memory at once on a rank. Default: chosen from the shapes and the device's total memory."""
    recompute: Literal["none", "all", "keep-dispatch"] | None = None
    """Trade time for memory by running each block again in the backward pass. Default: when a row would not fit."""
    recompute_blocks: Size | None = None
    """Recompute only this many of the blocks. Default: all, or on a GPU as few as let a row fit."""
    compile: bool | None = None
    """Compile the blocks and the loss. Default: on a GPU that has Triton, if the run is long enough to repay it."""

    given: Hidden[frozenset[str]] = field(default=frozenset(), compare=False, repr=False)
    """The dotted keys that the user chose. Filled in when settings are loaded."""
    from_run: Hidden[frozenset[str]] = field(default=frozenset(), compare=False, repr=False)
    """Those of them that come from a file which treadle wrote, such as a run's config.toml."""

    TRAINS_ON_REWARDS: ClassVar[bool] = False
    """The recipe itself uses --reward, which so needs no --task."""
    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        # Data and tokenizer are compared by content, so their paths may change.
        {"data", "eval_data", "tokenizer", "trust_remote_code", "eval_rows", "eval_weights", "skip_bad_steps"}
        | {"out", "save", "checkpoints", "async_save", "keep_last", "keep_every", "keep_steps", "push_to"}
        | {"eval_every", "push_every", "save_every", "save_minutes", "log_every", "stop_after", "minutes"}
        | {"tensorboard", "wandb", "watch", "profile", "peak_flops"}
        | {"device", "precision", "ranks", "max_restarts", "layout", "micro_rows", "recompute", "compile"}
        | {"from_", "fork"}  # the parent too is compared by content
        | {"attention", "recompute_blocks", "cpu_precision"}
        | {"task", "optim.offload", "optim.ns_dtype", "mixture.sources", "mixture.tags"}
    )
    """Keys and sections that say where and how visibly a run happens. The others define the run."""
    KEPT_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"data", "eval_data", "task", "tokenizer", "mixture.tags", "eval_rows", "eval_weights"}
        | {"keep_last", "keep_every", "keep_steps", "cpu_precision", "from_", "fork"}
    )
    """Those of them that a resume takes from the run unless the command gives them."""

    @property
    def run_folder(self) -> Path:
        if self.out and URL_START.match(self.out):
            raise SettingsError(
                f"--out {self.out} is a URL, and a run folder lies on a disk. "
                "Give a local folder, and keep the checkpoints in the bucket with --checkpoints URL."
            )
        return Path(self.out or f"runs/{self.recipe or 'run'}")

    @property
    def has_data(self) -> bool:
        return bool(self.data or self.mixture.sources)

    @property
    def draws_completions(self) -> bool:
        """The recipe itself uses --max-tokens."""
        return False

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def ships_best(self) -> bool:
        """Whether model/ is the best step however small its lead."""
        if self.keep_best is not None:
            return self.keep_best
        return self.patience is not None or self.best is not None

    @classmethod
    def defines_run(cls, key: str) -> bool:
        return not {key, key.partition(".")[0]} & cls.FREE_ON_RESUME


class ShapedSettings(Settings):
    """The type of any recipe's settings once the shape of a batch has been worked out. See `shaped`."""

    seq_len: int
    batch_rows: int


class ResolvedSettings(ShapedSettings):
    """The type of a job's settings, in which the length of the run is known too. See `resolved`."""

    steps: int


def shaped(settings: Settings) -> ShapedSettings:
    """The same object, checked."""
    _require(settings, "seq_len", "batch_rows")
    return cast(ShapedSettings, settings)


def resolved(settings: Settings) -> ResolvedSettings:
    """The same object, checked."""
    _require(settings, "seq_len", "batch_rows", "steps")
    return cast(ResolvedSettings, settings)


def _require(settings: Settings, *keys: str) -> None:
    for key in keys:
        if getattr(settings, key) is None:
            raise SettingsError(f"The settings have no {key}. Give it a value.")
