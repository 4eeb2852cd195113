"""`classifier`: an encoder or a decoder, fine-tuned to label texts or pairs of texts."""

from dataclasses import dataclass, field
from typing import Literal

from treadle.models.encoder.config import EncoderModelSettings
from treadle.recipes.encoder.settings import LAPTOP_MODEL, DocumentSettings
from treadle.settings.optim import OptimSettings, ScheduleSettings
from treadle.settings.tuning import TuningSettings
from treadle.settings.values import Amount, Count, Hidden, Proportion, Size, changed


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings(DocumentSettings, TuningSettings):
    """Sequence length, batch size, learning rates and epochs follow the data and the model, unless they are given."""

    recipe: Hidden[str] = "classifier"
    model: EncoderModelSettings = LAPTOP_MODEL
    num_labels: Size | None = None
    """Number of classes. Default: as many as the training data has."""
    cut_side: Literal["right", "left"] | None = None
    """The side on which a text that is too long is truncated. Default: the tokenizer's truncation_side."""
    token_types: Literal["tokenizer", "init"] = "tokenizer"
    """Which tokenizer decides whether the two texts of a pair get different token type ids: the run's, or the one
    stored with --init."""
    row_examples: Count | None = None
    """The most examples to pack into one sequence. 0 means no limit. Default: one step's examples if a few long texts
    make the sequences long, else no limit."""
    labels_are_classes: bool = False
    """Treat each distinct label as a class, even if the labels look like scores or lists of tags."""
    class_weights: tuple[str, ...] = ()
    """Class weights in the loss: `balanced`, or LABEL=WEIGHT pairs. balanced makes all classes count alike. Default: 1
    each."""
    label_smoothing: Proportion = 0.1
    """Label smoothing: the fraction of each target that is spread over all classes."""
    dropout: Proportion = 0.0
    """Dropout before the classification head. In a Hugging Face encoder, it applies wherever that model has dropout."""
    token_dropout: Proportion | None = None
    """The fraction of tokens that are masked or replaced at random in training. Default: 0.2, or 0 for a Hugging Face
    model."""
    lr_defaults: Literal["by-width", "fixed"] = "by-width"
    """Which default learning rates Muon uses. by-width scales them to the hidden size, and fixed takes those tuned for
    MNLI at hidden size 768."""
    muon_weight_decay: Amount = 0.1
    """The default of --optim.weight-decay when the optimizer is Muon."""
    eval_every: Count | None = None  # type: ignore[assignment]
    """Evaluate every this many steps. With 0, there is no evaluation during the run, but still one at its end. Default:
    each epoch, and about ten times at most."""
    optim: OptimSettings = field(
        default_factory=lambda: OptimSettings(name="muon", beta1=0.8, momentum_warmup=300, ns_eps=1e-7)
    )
    schedule: ScheduleSettings = field(
        default_factory=lambda: ScheduleSettings(warmup_fraction=0.05, decay="linear", floor=0.0)
    )


_MNLI = {
    "model": EncoderModelSettings(),
    "num_labels": 3,
    "label_smoothing": 0.0,
    "dropout": 0.5,
    "token_dropout": 0.0,
    "default_tokenizer": "modernbert",
    "lr_defaults": "fixed",
    "muon_weight_decay": 0.0,
    "steps": 2000,
    "seq_len": 1024,
    "batch_rows": 4,
    "eval_every": 100,
    "optim.clip": None,
    "schedule": {"warmup_steps": 100, "decay_fraction": 0.6},
}

CLASSIFIER_PRESETS = {"classifier": ClassifierSettings(), "classifier-mnli": changed(ClassifierSettings(), _MNLI)}
