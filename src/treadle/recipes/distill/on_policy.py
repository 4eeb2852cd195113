"""On-policy distillation: the student completes each prompt, and the teacher judges what it wrote."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from treadle.batch import Batch
from treadle.data.repacking import repacked
from treadle.data.stream import Rows
from treadle.job import Job, Preparation, Prepared, Twin, Workload
from treadle.parallel.layout import Layout
from treadle.recipes.shared.prompts import prompt_numbers
from treadle.recipes.shared.rollouts import Sampler, as_sample, drawing_figures, own_share, step_prompts


@dataclass
class OwnCompletions(Preparation):
    sampler: Sampler

    @property
    def workload(self) -> Workload:
        return Workload(repacks=True, completions=1, max_tokens=self.sampler.sampling.max_tokens, policy_passes=1)

    def step(self, layout: Layout, step: int, batches: list[Batch]) -> Prepared:
        started = time.perf_counter()
        prompts = step_prompts(batches)
        rollouts = self.sampler.draw(layout, {(step, place): prompt for place, prompt in enumerate(prompts)})
        sample = as_sample(self.sampler.prompts[prompts[0]], rollouts[0])
        figures = {**drawing_figures(rollouts), "drawing_seconds": time.perf_counter() - started, "samples": [sample]}
        documents = [self.sampler.document(rollout) for rollout in own_share(rollouts)]
        if not documents:  # there are more ranks than prompts
            documents = [self.sampler.document(rollouts[0]).blank()]
        return Prepared(layout.repack(documents), figures)

    def measure(self, layout: Layout, rows: Rows, adjust: Callable[[Batch], Batch]) -> dict[str, Tensor]:
        """On completions of the held-out prompts, which are drawn from the same random numbers in every run."""
        batch = adjust(rows.take(np.arange(len(rows))))
        sampler = self.sampler.with_sampling(seed=0, loops=batch.loops)
        wanted: dict[tuple[object, ...], int] = {}
        for place, prompt in enumerate(prompt_numbers([batch])):
            wanted["held out", place] = prompt
        documents = [sampler.document(rollout) for rollout in sampler.draw(layout, wanted)]
        return layout.measure(_BatchRows(repacked(documents, layout.settings.seq_len)), adjust)

    def for_check(self) -> "OwnCompletions":
        return OwnCompletions(self.sampler.for_check())

    def twins(self, job: Job, batch: Batch) -> Sequence[Twin]:
        return [self.sampler.twin(job.model, batch)]


@dataclass
class _BatchRows(Rows):
    """The rows of one batch, as an evaluation set."""

    batch: Batch

    def __len__(self) -> int:
        return len(self.batch)

    def take(self, indices: np.ndarray) -> Batch:
        return self.batch[indices]
