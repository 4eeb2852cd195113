"""The choices that a comparison of runs rests on. They are the flags of `compare` and `report`."""

import os
from dataclasses import dataclass

from treadle.analysis import laws
from treadle.settings.values import Amount

HIGHER_IS_BETTER = ("accuracy", "accuracy_norm", "f1", "reward")
LOWER_IS_BETTER = ("loss", "bpb", "perplexity")
"""The endings of the figures that runs can be ranked by."""


def higher_is_better(metric: str) -> bool:
    return is_task_figure(metric) or metric.endswith(HIGHER_IS_BETTER)


def is_task_figure(metric: str) -> bool:
    return metric.startswith("task/") and not metric.endswith(("_stderr", "/items", "/left_out"))


@dataclass(frozen=True, kw_only=True)
class Method:
    baseline: tuple[str, ...] = ()
    """The runs to judge the others against: their folders, or settings that pick them, such as optim.name=adamw."""
    metric: str | None = None
    """The held-out figure to rank by, such as macro_f1, SOURCE/bpb or task/NAME/accuracy. Default: a classifier's
    accuracy, else the loss. With --baseline it is the macro loss, and where tokenizers differ it is bits per byte."""
    scales: tuple[Amount, ...] = ()
    """Budgets in FLOPs; a run counts at the nearest. Default: runs within 25% of each other are one scale."""
    asymptote: Amount | None = None
    """The loss that endless compute would reach. Default: 1.6 under the Llama 3 tokenizer, else 0."""
    exponent: Amount = laws.EXPONENT
    """Of the scaling law that turns a lower loss into a speedup."""
    horizons: tuple[Amount, ...] = (1e21, 1e23)
    """Budgets at which gate 2 compares the fitted laws."""
    loss_noise: Amount = 0.01
    """The standard deviation of the loss between seeds, for a speedup that rests on one seed on each side."""

    @property
    def baseline_folders(self) -> list[str]:
        return [name for name in self.baseline if os.path.exists(name)]
