"""`quick`: a modern decoder trained with Muon, sized for about a megabyte of text on a laptop."""

from dataclasses import dataclass, field

from treadle.settings.optim import OptimSettings, ScheduleSettings
from treadle.settings.text import TextSettings
from treadle.settings.values import Count, Hidden, Share, Size


@dataclass(frozen=True, kw_only=True)
class QuickModelSettings:
    depth: Size = 2
    """Blocks. The one dial: width, batch, rates and the length of the run follow it."""
    dropout: Share = 0.0
    """On what each block adds. It helps a run of many epochs."""


@dataclass(frozen=True, kw_only=True)
class QuickSettings(TextSettings):
    recipe: Hidden[str] = "quick"
    model: QuickModelSettings = field(default_factory=QuickModelSettings)
    eval_every: Count = 500
    optim: OptimSettings = field(default_factory=lambda: OptimSettings(name="muon", beta1=0.6, momentum=0.9, clip=None))
    schedule: ScheduleSettings = field(
        default_factory=lambda: ScheduleSettings(warmup_fraction=0.02, decay="linear", decay_fraction=0.6, floor=0.02)
    )


PRESETS = {"quick": QuickSettings()}
