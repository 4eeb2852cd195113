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
    """The runs to compare the others with. Give their folders, or settings that select them, such as
    optim.name=adamw."""
    metric: str | None = None
    """The validation metric to rank by, such as macro_f1, SOURCE/bpb or task/NAME/accuracy. Default: accuracy for
    classifiers, bits per byte if the tokenizers differ, the macro loss with --baseline, and else the loss."""
    scales: tuple[Amount, ...] = ()
    """Compute budgets, in FLOPs. Each run is counted at the nearest one. Default: runs within 25% of each other share a
    budget."""
    asymptote: Amount | None = None
    """The irreducible loss of the scaling law, which unlimited compute would reach. Default: 1.6 with the Llama 3
    tokenizer, else 0."""
    exponent: Amount = laws.EXPONENT
    """The exponent of the scaling law that converts a lower loss into a compute speedup."""
    horizons: tuple[Amount, ...] = (1e21, 1e23)
    """The compute budgets, in FLOPs, to which the fitted scaling laws are extrapolated and compared (gate 2)."""
    loss_noise: Amount = 0.01
    """The standard deviation of the loss between seeds. It is assumed when each side of a comparison has only one
    seed."""

    @property
    def baseline_folders(self) -> list[str]:
        return [name for name in self.baseline if os.path.exists(name)]
