"""`encoder`: a bidirectional model that learns to recover masked tokens, at full size and for a laptop."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

from treadle.errors import SettingsError
from treadle.models.encoder.config import EncoderModelSettings
from treadle.settings.optim import OptimSettings, ScheduleSettings
from treadle.settings.run import Settings
from treadle.settings.values import Amount, Count, Hidden, Size, changed

MODERNBERT_TOKENIZER = "answerdotai/ModernBERT-base"

LAPTOP_MODEL = EncoderModelSettings(num_hidden_layers=4, hidden_size=128, num_attention_heads=4, intermediate_size=256)


@dataclass(frozen=True, kw_only=True)
class Ramp:
    """A value that changes linearly over the run."""

    start: Amount
    """The value at the start of the run."""
    end: Amount
    """The value at the end of the run."""
    step: Amount
    """The value is rounded down to a multiple of this."""

    def at(self, step: int, steps: int) -> float:
        start, end, unit = self._exact()
        value = start + (end - start) * Fraction(step, steps)
        return float(unit * math.floor(value / unit))

    def check(self, name: str) -> None:
        start, end, unit = self._exact()
        if not unit or start % unit or end % unit:
            raise SettingsError(
                f"The ramp {name} runs from {self.start:g} to {self.end:g} in steps of {self.step:g}. "
                f"Give a --{name}.step above 0 that divides both ends."
            )

    def _exact(self) -> list[Fraction]:
        """As they were written. In floats, 0.12 / 0.01 could be rounded down to 11."""
        return [Fraction(str(value)) for value in (self.start, self.end, self.step)]


@dataclass(frozen=True, kw_only=True)
class DocumentSettings(Settings):
    """What pretraining an encoder and fine-tuning one have in common."""

    model: EncoderModelSettings = field(default_factory=EncoderModelSettings)
    shuffle: bool = True
    """Shuffle the documents before they are packed, and the sequences in each epoch."""
    max_epochs: Size | None = None
    """End the run early rather than train for more epochs than this."""
    lowercase: bool = True
    """Lowercase the text, if the tokenizer is trained on the data."""
    default_tokenizer: Literal["learned", "modernbert"] = "learned"
    """The tokenizer to use when neither --tokenizer nor --init gives one. learned trains one on the data, and
    modernbert takes ModernBERT's."""
    reference_steps: Size = 2000
    """The number of steps for which the default --optim.momentum-warmup was tuned. A shorter run gets a shorter
    warmup."""
    log_every: Count = 10
    save_every: Count = 0
    optim: OptimSettings = field(
        default_factory=lambda: OptimSettings(name="muon", beta1=0.8, clip=None, momentum_warmup=300, ns_eps=1e-7)
    )


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(DocumentSettings):
    recipe: Hidden[str] = "encoder"
    mask: Ramp = field(default_factory=lambda: Ramp(start=0.2, end=0.12, step=0.01))
    """The masking probability: the fraction of tokens that are replaced by MASK."""
    noise: Ramp = field(default_factory=lambda: Ramp(start=0.09, end=0.015, step=0.0075))
    """The fraction of tokens that are replaced by a random token. The same fraction again is predicted but left
    unchanged."""
    window: Ramp = field(default_factory=lambda: Ramp(start=1024, end=8192, step=128))
    """The sliding attention window: a token attends to those that are closer than this."""
    lr_defaults: Literal["large-model", "small-model"] = "large-model"
    """Which set of default learning rates to use. Those for a small model are higher."""
    default_tokenizer: Literal["learned", "modernbert"] = "modernbert"
    reference_steps: Size = 50_000
    steps: Size | None = 50_000
    seq_len: Size | None = 12_288
    batch_rows: Size | None = 32
    schedule: ScheduleSettings = field(
        default_factory=lambda: ScheduleSettings(
            warmup_steps=2000, warmup_fraction=0.04, decay="linear", decay_fraction=0.8, floor=0.0
        )
    )

    def check(self) -> None:
        for name in ("mask", "noise", "window"):
            getattr(self, name).check(name)
        if self.window.step % 1 or not min(self.window.start, self.window.end):
            raise SettingsError("A window is a whole number of tokens, 1 or more. Change --window.step or its ends.")
        for end in ("start", "end"):
            share = getattr(self.mask, end) + 2 * getattr(self.noise, end)
            if not 0 < share <= 1:
                raise SettingsError(
                    f"--mask.{end} and twice --noise.{end} make {share:.0%} of the tokens targets. "
                    "Choose them so that it is above 0% and at most 100%."
                )


_LAPTOP: dict[str, object] = {
    "model": LAPTOP_MODEL,
    "lr_defaults": "small-model",
    "default_tokenizer": "learned",
    "reference_steps": 2000,
    "steps": None,
    "seq_len": 128,
    "batch_rows": 16,
    "eval_every": 500,
    "eval_rows": 1000,
    "window": Ramp(start=128, end=128, step=128),
    # A small text is read many times. More masks and a decay keep it from being learned by heart.
    "mask": Ramp(start=0.45, end=0.3, step=0.01),
    "noise": Ramp(start=0.03, end=0.015, step=0.0075),
    "optim.weight_decay": 0.2,
}

ENCODER_PRESETS = {"encoder": EncoderSettings(), "encoder-laptop": changed(EncoderSettings(), _LAPTOP)}
