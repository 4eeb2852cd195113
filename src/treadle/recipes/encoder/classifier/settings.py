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
    """Rows, batch, rates and the length of the run follow the data and the model, unless they are given."""

    recipe: Hidden[str] = "classifier"
    model: EncoderModelSettings = LAPTOP_MODEL
    num_labels: Size | None = None
    """Default: as many as the training data has."""
    cut_side: Literal["right", "left"] | None = None
    """The side on which a text that is too long is cut. Default: the tokenizer's truncation_side."""
    token_types: Literal["tokenizer", "init"] = "tokenizer"
    """Which tokenizer says whether the texts of a pair have two token types: the run's, or the one beside --init."""
    row_examples: Count | None = None
    """The most examples in a row; 0 is no limit. Default: one step's, if a long text makes rows longer than that."""
    labels_are_classes: bool = False
    """Take each different label as a class, even if the labels look like scores or lists of tags."""
    class_weights: tuple[str, ...] = ()
    """LABEL=WEIGHT for those that do not weigh 1; or `balanced`, which makes all classes count alike."""
    label_smoothing: Proportion = 0.1
    """The share of each target that is spread over all classes."""
    dropout: Proportion = 0.0
    """Before the class head; in a Hugging Face encoder, wherever it has dropout."""
    token_dropout: Proportion | None = None
    """The share of tokens made MASK or random in training. Default: 0.2, or 0 for a Hugging Face encoder."""
    lr_defaults: Literal["by-width", "fixed"] = "by-width"
    """Muon's learning rates where none is given: scaled to the model's width, or those tuned for MNLI at width 768."""
    muon_weight_decay: Amount = 0.1
    """What --optim.weight-decay is under Muon, unless it is given."""
    eval_every: Count | None = None  # type: ignore[assignment]
    """Steps between evaluations; 0 leaves only the final one. Default: each epoch, but about ten times at most."""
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
