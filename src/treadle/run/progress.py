"""How far a run has come. With the tensors, this is all that a checkpoint holds."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from treadle.run.best import Metric, Results

RECENT_STEPS = 500
WARMUP_STEPS = 10
"""This many steps after each start or resume may be slowed by compiling."""


@dataclass
class Progress:
    step: int = 0
    """Steps done."""
    updates: int = 0
    """Optimizer updates made. A skipped step makes none."""
    tokens: int = 0
    flops: float = 0.0
    train_seconds: float = 0.0
    warmup_tokens: int = 0
    warmup_seconds: float = 0.0
    """These two are sums over the first steps after each start."""
    recent_rates: list[float] = field(default_factory=list)
    """Tokens a second of the last steps."""
    recent_losses: list[float] = field(default_factory=list)
    recent_norms: list[float] = field(default_factory=list)
    """The last steps' losses and gradient norms, with which --skip-spikes compares a step."""
    bad_steps_in_a_row: int = 0
    loss_scale: dict[str, Any] | None = None
    """In fp16, the state of its `LossScale`."""
    first_results: Results | None = None
    """Of the evaluations before step 1."""
    results: Results | None = None
    """Of the latest evaluations."""
    evaluated_step: int | None = None
    """When those were made."""
    best_results: Results | None = None
    best_step: int | None = None
    since_best: int = 0
    """Evaluations since the best one."""
    kept_steps: list[int] = field(default_factory=list)
    """The checkpoints that are kept for good."""

    def __post_init__(self) -> None:
        self._first_step = self.step

    @property
    def compile_seconds(self) -> float:
        """How much longer the first steps took than they would at the median speed. It is part of `train_seconds`."""
        rate = statistics.median(self.recent_rates or [0])
        return max(0.0, self.warmup_seconds - self.warmup_tokens / rate) if rate else 0.0

    @property
    def current_results(self) -> Results | None:
        """Of the weights as they are now, if they have been evaluated."""
        return self.results if self.evaluated_step == self.step else None

    def note_step(self, tokens: int, flops: float, seconds: float) -> None:
        self.tokens += tokens
        self.flops += flops
        self.train_seconds += seconds
        if self.step - self._first_step <= WARMUP_STEPS:
            self.warmup_tokens += tokens
            self.warmup_seconds += seconds
        self.recent_rates.append(round(tokens / seconds, 2))
        del self.recent_rates[:-RECENT_STEPS]

    def note_evaluation(self, results: Results) -> None:
        self.results = results
        self.evaluated_step = self.step
        if self.step == 0:
            self.first_results = results

    def note_if_best(self, metric: Metric) -> bool:
        """True if the latest evaluation is a new best, which must be strictly better."""
        if metric.cost(self.results) < metric.cost(self.best_results):
            self.best_results = self.results
            self.best_step = self.step
            self.since_best = 0
            return True
        self.since_best += 1
        return False
