"""How far a run has come. With the tensors, this is all that a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any

RECENT_STEPS = 500


@dataclass
class Progress:
    step: int = 0
    """Steps done."""
    updates: int = 0
    """Those that changed the weights."""
    tokens: int = 0
    flops: float = 0.0
    train_seconds: float = 0.0
    recent_rates: list[float] = field(default_factory=list)
    """Tokens a second of the last steps."""
    bad_steps_in_a_row: int = 0
    first_results: dict[str, Any] | None = None
    """Of the evaluations before step 1."""
    results: dict[str, Any] | None = None
    """Of the latest evaluations, by name."""
    best_results: dict[str, Any] | None = None
    best_step: int | None = None
    since_best: int = 0
    """Evaluations since the best one."""

    def note_step(self, tokens: int, flops: float, seconds: float) -> None:
        self.tokens += tokens
        self.flops += flops
        self.train_seconds += seconds
        self.recent_rates.append(round(tokens / seconds, 2))
        del self.recent_rates[:-RECENT_STEPS]

    def note_evaluation(self, results: dict[str, Any]) -> bool:
        """True for a new best, which must be strictly lower."""
        self.results = results
        if self.step == 0:
            self.first_results = results
        loss = main_result(results).get("loss")
        best = main_result(self.best_results).get("loss")
        if loss is not None and (best is None or loss < best):
            self.best_results = results
            self.best_step = self.step
            self.since_best = 0
            return True
        self.since_best += 1
        return False


def main_result(results: dict[str, Any] | None) -> dict[str, Any]:
    """That of the first evaluation, which is the run's."""
    if not results:
        return {}
    return next(iter(results.values()))
