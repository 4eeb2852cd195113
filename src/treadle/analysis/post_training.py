"""What post-training adds to a plan: generating completions, and the forward passes of frozen models.

Every completion is taken to run to its limit.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from treadle.generate.rows import ACCELERATOR_LIMITS, CACHE_SHARE, CPU_LIMITS
from treadle.job import Job, Workload
from treadle.models.shapes import kernel_shapes

SAMPLED_ROWS = 64


@dataclass(frozen=True)
class PostTrainingCosts:
    """Any job has them. For one that only trains on its stream's rows, they change nothing."""

    job: Job

    @cached_property
    def workload(self) -> Workload:
        return self.job.workload

    @cached_property
    def _example_length(self) -> int:
        """The mean tokens of a pair, or of a prompt with one completion."""
        count = min(SAMPLED_ROWS, self.job.stream.size(0))
        return math.ceil(self.job.stream.rows(0, 0, count).real_tokens() / count) + self.workload.max_tokens

    def trained_rows(self, rows: int) -> int:
        """How many rows of --seq-len a step trains on, if its stream gives so many."""
        if not self.workload.repacks:
            return rows
        examples = rows * max(1, self.workload.completions)
        return math.ceil(examples / max(1, self.job.seq_len // self._example_length))

    def trained_tokens(self, rows: int, tokens: int) -> int:
        """The same for the tokens of so many of the stream's rows."""
        return max(1, self.workload.completions) * (tokens + rows * self.workload.max_tokens)

    def further_flops(self) -> tuple[float, float]:
        """Nominal and attended, of the forward passes that a token takes beside training."""
        models = [self.job.model] * self.workload.policy_passes
        models += [*self.job.frozen_models, *self.workload.unsharded_models]
        costs = [model.flops(self.job.seq_len) for model in models]
        return sum(cost.nominal for cost in costs), sum(cost.attended for cost in costs)

    def cache_bytes(self, ranks: int, on_accelerator: bool, value_bytes: int, spare: int) -> int:
        """A rank's KV cache and logits while it generates. It generates fewer at once if the `spare` bytes are few."""
        model = self.job.model
        shapes = kernel_shapes(model, self.job.seq_len)
        slot_bytes = 2 * model.depth() * shapes.key_heads * shapes.head_size * value_bytes
        row_bytes = self._example_length * slot_bytes + 4 * 4 * model.vocab_size  # four copies of the logits
        limits = ACCELERATOR_LIMITS if on_accelerator else CPU_LIMITS
        wanted = math.ceil(self.job.stream.size(0) * self.workload.completions / ranks)
        fitting = max(1, int(CACHE_SHARE * spare // row_bytes))
        return row_bytes * min(wanted, limits.rows, fitting)

    def generation(self) -> dict[str, Any] | None:
        if not self.workload.completions:
            return None
        completions = self.job.stream.size(0) * self.workload.completions
        return {"completions_per_step": completions, "max_tokens": self.workload.max_tokens}
