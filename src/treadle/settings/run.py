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
from treadle.settings.values import Amount, Count, Decay, Hidden, Proportion, Size

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class WatchSettings:
    """Log the norms of gradients, weights and activations. This does not change the run."""

    every: Count = 0
    """Log the norms every this many steps. 0 turns this off."""
    targets: tuple[Literal["gradients", "parameters", "updates", "optimizer", "activations"], ...] = (
        "gradients",
        "parameters",
    )
    """What to measure. For activations, each block's largest output and its RMS are logged, which costs a forward
    pass."""
    histograms: bool = False
    """Also log a histogram of the magnitudes in each tensor."""


@dataclass(frozen=True, kw_only=True)
class ProfileSettings:
    """Record a profiler trace of some steps, to open in Perfetto or chrome://tracing."""

    ranks: tuple[Count, ...] = ()
    """The processes to profile, counted from 0. Give 0 to profile a run of one process."""
    start: Count = 5
    """Number of steps to wait before the trace starts."""
    count: Size = 25
    """Number of steps to trace."""


@dataclass(frozen=True, kw_only=True)
class WandbSettings:
    """Log the metrics to Weights & Biases."""

    project: str | None = None
    """The W&B project. Naming one turns logging to W&B on."""
    entity: str | None = None
    """The W&B user or team."""
    group: str | None = None
    """A name under which W&B shows runs together."""
    tags: tuple[str, ...] = ()
    """Tags for the run in W&B."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: Hidden[str] = ""
    """The recipe or preset whose defaults these settings change."""

    data: tuple[str, ...] = ()
    """Training data: files, folders, globs, URLs or Hub datasets. Write NAME=PATH to name a source, as a mixture
    needs."""
    eval_data: tuple[str, ...] = ()
    """Validation data, in the same forms as --data. Default: a part of --data is held out."""
    data_split: str | None = None
    """The split to train on, if the dataset has splits. Give `all` for every split. Default: train."""
    eval_split: str | None = None
    """The split to evaluate on. It is taken from --eval-data if that is given, and else from --data. Default:
    validation."""
    data_config: str | None = None
    """The configuration (subset) to read, if the dataset has several."""
    limit: Size | None = None
    """Train on only the first N training records of each source."""
    columns: tuple[str, ...] = ()
    """Say which column is which when their names do not tell, as in prompt=src answer=tgt."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8 and have no byte order mark, such as cp1252."""
    skip_bad_records: bool = False
    """Skip and count malformed records. Without this, a file that has one is refused."""
    special_tokens: Literal["text", "ids"] = "text"
    """How to tokenize data that spells out a special token, such as <|endoftext|>: as ordinary text, or as that token's
    id."""
    reader_version: Hidden[Literal[1, 2]] = 2
    """1 in a run of treadle 0.1, which keeps all splits of its data, and stops if its records would now differ."""
    template_date: Hidden[str | None] = None
    """The day on which the run began, if its chat template writes today's date. Its data then stays the same."""
    holdout: Proportion = 0.05
    """The fraction of the data that is held out for validation when there is no --eval-data. 0 turns evaluation off."""
    holdout_by: Literal["content", "position"] = "content"
    """How the validation split is made. With content, no duplicate of a held-out record is trained on. With position,
    as in treadle 0.1, duplicates stay in the training data."""
    eval_rows: Size | None = None
    """Evaluate at most this many sequences of each validation set. They are the same ones every time. Default: all."""
    task: tuple[str, ...] = ()
    """Files of multiple-choice questions or problems, to score at the start and at each evaluation. Write NAME=PATH to
    name a task."""
    reward: tuple[str, ...] = ()
    """The reward: exact, number, regex:PATTERN, FILE.py:FUNCTION or a reward model. It scores the answers to problems,
    and several are added up."""
    reward_weights: tuple[float, ...] = ()
    """A weight for each reward function. Default: 1 each."""
    max_tokens: Size = 512
    """The most new tokens in a sampled completion. This also limits the answers to the problems of a --task."""
    samples: Size = 1
    """Number of answers to sample for each problem of a --task. One answer is greedy, and several give pass@k."""
    mixture: MixtureSettings = field(default_factory=MixtureSettings)

    init: str | None = None
    """The model to start from: a Hub name, a model folder, a run or a checkpoint. Only its weights are taken, not its
    optimizer state."""
    from_: Annotated[str | None, tyro.conf.arg(name="from")] = None
    """Branch from this run or checkpoint, with its weights, optimizer state, step number and place in the data. Its
    settings become the defaults, and --steps is the new total."""
    fork: Hidden[str | None] = None
    """What a branch has to know of its parent, as JSON. See settings/fork.py."""
    trust_remote_code: bool = False
    """Allow Python code to run that comes with a model, or that a config file names."""
    tokenizer: str | None = None
    """The tokenizer: a Hub name, a folder, bytes, or bpe:N to train one of N tokens. Default: that of --init, or else
    the recipe's own."""
    seed: Count = 0
    """Random seed, for the initial weights and the order of the data."""
    data_seed: Count | None = None
    """A separate random seed for the order of the data. Default: --seed."""
    order_version: Hidden[Literal[1, 2]] = 2
    """1 in a run of treadle 0.1, which holds the whole shuffled order of its data in memory."""

    steps: Size | None = None
    """Length of the run, in optimizer steps. The learning rate schedule spans it. Give only one of --steps, --epochs,
    --tokens and --minutes."""
    epochs: Amount | None = None
    """Length of the run, in epochs. It may be a fraction."""
    tokens: Amount | None = None
    """Length of the run, in training tokens."""
    minutes: Amount | None = None
    """Length of the run, in minutes on this machine. A few steps are timed to choose the number of steps, which a
    resumed run keeps."""
    seq_len: Size | None = None
    """Sequence length, in tokens. Short examples are packed together into sequences of this length."""
    batch_rows: Size | None = None
    """Global batch size, in sequences. It is the total over all devices, and gradient accumulation is worked out from
    it."""
    batch_schedule: tuple[tuple[Size, Size], ...] = ()
    """Change the batch size during the run. Give pairs of STEP SIZE: after that step, the global batch size is SIZE."""

    optim: OptimSettings = field(default_factory=OptimSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    ema: Decay | None = None
    """Keep an exponential moving average (EMA) of the weights, with this decay."""
    eval_weights: Literal["live", "ema", "both"] = "both"
    """With --ema, whether to evaluate the live weights, their moving average, or both."""
    keep_best: bool | None = None
    """Save the step with the lowest validation loss as the final model. With --no-keep-best, the last step is saved.
    Default: the last step, unless the run repeats its data and that step is over 5% worse than the best."""
    best: str | None = None
    """The metric that picks the best step, such as accuracy, macro_f1 or task/NAME/reward. It implies --keep-best.
    Default: the validation loss."""
    patience: Size | None = None
    """Early stopping: stop after this many evaluations in a row without improvement. It implies --keep-best."""
    skip_bad_steps: Count = 0
    """Skip up to this many steps in a row whose loss or gradient is NaN or infinite. One more stops the run."""
    skip_steps: tuple[Size, ...] = ()
    """Skip the batches of these steps. They make no update, and all other steps keep their batches."""
    skip_spikes: bool = False
    """Skip any step whose loss or gradient norm is far above its recent range."""

    out: str | None = None
    """The output folder. The same command resumes the run that it holds. Default: runs/RECIPE."""
    save: bool = True
    """With --no-save, nothing is written: no run folder, checkpoint or model. The results are only printed."""
    checkpoints: str | None = None
    """Keep the checkpoints in this folder or bucket URL. Default: in the output folder."""
    eval_every: Count = 1000
    """Evaluate every this many steps. With 0, there is no evaluation during the run, but still one at its end."""
    save_every: Count = 1000
    """Save a checkpoint every this many steps. With 0, checkpoints are saved only by --save-minutes and at the end."""
    save_minutes: Amount = 10
    """Also save a checkpoint when this many minutes have passed without one. 0 turns this off."""
    async_save: bool = False
    """Write checkpoints in the background while training goes on. This needs a copy of the state in CPU memory."""
    keep_last: Size = 2
    """Number of recent checkpoints to keep. Older ones are deleted."""
    keep_every: Count = 0
    """Every this many steps, save a checkpoint that is never deleted. 0 turns this off."""
    keep_steps: tuple[Size, ...] = ()
    """At each of these steps, save a checkpoint that is never deleted."""
    log_every: Count = 20
    """Write the training metrics to metrics.jsonl every this many steps."""
    stop_after: Size | None = None
    """Save and exit after this step, without shortening the learning rate schedule. The run can be resumed."""
    push_to: str | None = None
    """Upload the model to this Hugging Face Hub repository when the run ends or stops."""
    push_every: Count = 0
    """Also upload the model every this many steps, under a tag such as step-1000. The Hub stores every upload."""
    tensorboard: bool = False
    """Log the metrics for TensorBoard, into tensorboard/ in the output folder."""
    wandb: WandbSettings = field(default_factory=WandbSettings)
    watch: WatchSettings = field(default_factory=WatchSettings)
    profile: ProfileSettings = field(default_factory=ProfileSettings)
    peak_flops: Amount | None = None
    """The peak FLOP/s of one device. It is needed to report MFU on hardware that treadle does not know."""

    device: Literal["cpu", "cuda", "mps"] | None = None
    """The device to train on. A Mac's GPU is used only if you ask for mps. Default: cuda if there is a GPU, else
    cpu."""
    precision: Precision | None = None
    """Mixed precision: the type of the matrix products. The trained weights stay in fp32. Default: bf16 on a GPU, or
    fp16 on a T4 or V100; on a CPU, bf16 if it has the instructions and the hidden size is at least 256, else fp32."""
    cpu_precision: Hidden[Literal["fp32", "bf16"] | None] = None
    """The precision in which this run last trained on a CPU, and goes on there unless --precision is given."""
    attention: Literal["auto", "plain"] = "auto"
    """The attention kernel. auto picks the fastest that works, such as FlashAttention. plain always uses PyTorch's
    SDPA, which needs no compiler and no Triton."""
    ranks: Size = 1
    """Number of processes to start on this machine, one for each GPU. They are started through torchrun."""
    max_restarts: Count = 0
    """With --ranks, how many times to restart from the last checkpoint after a process dies."""
    layout: LayoutSettings = field(default_factory=LayoutSettings)
    micro_rows: Size | None = None
    """Micro-batch size on each device, which sets the gradient accumulation. It counts the sequences in memory at once,
    and changes speed and memory but not the result. Default: chosen to fit the device's memory."""
    recompute: Literal["none", "all", "keep-dispatch"] | None = None
    """Activation checkpointing (gradient checkpointing), which saves memory by running each block again in the backward
    pass. keep-dispatch does the same, but keeps what a mixture of experts sent between devices. Default: on only if one
    sequence would not fit without it."""
    recompute_blocks: Size | None = None
    """Use activation checkpointing in only this many blocks. Default: all, or on a GPU as few as let a sequence fit."""
    compile: bool | None = None
    """Compile the blocks and the loss with torch.compile. Default: on a GPU that has Triton, if the run is long enough
    to repay it."""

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
        | {"attention", "recompute_blocks", "cpu_precision", "template_date"}
        | {"task", "optim.offload", "optim.ns_dtype", "mixture.sources", "mixture.tags"}
    )
    """The keys and sections that a resume may change, such as hardware and logging. The others define the run."""
    KEPT_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"data", "eval_data", "task", "tokenizer", "mixture.tags", "eval_rows", "eval_weights"}
        | {"keep_last", "keep_every", "keep_steps", "cpu_precision", "template_date", "from_", "fork"}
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
        section = key.partition(".")[0]
        return key not in cls.FREE_ON_RESUME and section not in cls.FREE_ON_RESUME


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
