"""What a step of reinforcement learning does before it trains: draw, score, compare, and pack."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from treadle import collectives
from treadle.batch import Batch
from treadle.data.stream import Rows
from treadle.errors import notice
from treadle.inference.rewards import Attempt, Rewards, Score
from treadle.job import Job, Preparation, Prepared, Twin, Workload
from treadle.models.base import Model
from treadle.parallel.layout import Layout
from treadle.recipes.rl.advantages import advantages, are_equal
from treadle.recipes.rl.metrics import Group, evaluation_sums, step_figures
from treadle.recipes.rl.settings import RLSettings
from treadle.recipes.shared.prompts import prompt_numbers
from treadle.recipes.shared.rollouts import Rollout, Sampler, own_share, side_by_side, step_prompts
from treadle.seeds import numpy_generator

STEPS_BEFORE_WARNING = 10


class Example(NamedTuple):
    """A completion to train on."""

    place: int
    """That of its group in the step."""
    rollout: Rollout
    advantage: float


@dataclass
class Experience(Preparation):
    """Turns a step's prompts into rows of completions, each with its advantage."""

    settings: RLSettings
    sampler: Sampler
    rewards: Rewards
    sources: Mapping[str, range]
    """The numbers of each source's training prompts."""
    reference: Model | None = None
    reward_models: Sequence[Model] = ()
    is_trial: bool = False
    """For a check or a benchmark: every advantage is raised at random, so that neither gradient nor loss is 0."""
    _seconds: dict[str, float] = field(default_factory=dict, init=False)
    _steps_without_advantages: int = field(default=0, init=False)

    @property
    def updates(self) -> int:
        return self.settings.updates

    @property
    def workload(self) -> Workload:
        return Workload(
            repacks=True,
            completions=self.settings.group_size,
            max_tokens=self.settings.max_tokens,
            policy_passes=1 if self.updates == 1 else 2,
            unsharded_models=self.reward_models,
        )

    def start(self, job: Job, layout: Layout) -> None:
        self.rewards.use_device(layout.device, in_fp32=layout.settings.precision == "fp32")

    def step(self, layout: Layout, step: int, batches: list[Batch]) -> Prepared:
        self._seconds = {"drawing_seconds": 0.0, "scoring_seconds": 0.0}
        groups = self._sample_groups(layout, dict(enumerate(step_prompts(batches))), step, refill_round=0)
        # These come before any group is replaced, which would flatter them.
        figures = step_figures(list(groups.values()), self.sampler.prompts)
        for refill_round in range(1, self.settings.refill + 1):
            replacements = self._replacements(groups, step, refill_round)
            if replacements:
                groups |= self._sample_groups(layout, replacements, step, refill_round)
        trained = list(groups.values())
        if self.settings.refill:
            figures["equal_groups_after_refill"] = statistics.fmean(are_equal(group.rewards) for group in trained)
        self._warn_if_stuck(trained, layout.settings.steps)

        batches = layout.repack(self.rows(trained))
        if self.reference is not None:
            batches = self._with_logprobs("reference", self.reference, layout, batches)
        if self.settings.updates > 1:  # those from drawing may have another precision, which would look like a change
            batches = self._with_logprobs("old", layout.model, layout, batches)
        return Prepared(batches, figures | self._seconds)

    def _sample_groups(
        self, layout: Layout, prompts: Mapping[int, int], step: int, refill_round: int
    ) -> dict[int, Group]:
        """Draw and score a group for each place in the step. `prompts` has the prompt's number for each."""
        size = self.settings.group_size
        wanted: dict[tuple[object, ...], int] = {}
        for place, prompt in prompts.items():
            for number in range(size):
                wanted[step, refill_round, place, number] = prompt
        started = time.perf_counter()
        rollouts = self.sampler.draw(layout, wanted)
        drawn = time.perf_counter()
        scores = self.score(rollouts, size)
        self._seconds["drawing_seconds"] += drawn - started
        self._seconds["scoring_seconds"] += time.perf_counter() - drawn

        groups = {}
        for place, start in zip(prompts, range(0, len(rollouts), size), strict=True):
            groups[place] = Group(rollouts[start : start + size], scores[start : start + size])
        return groups

    def score(self, rollouts: Sequence[Rollout], group_size: int) -> list[Score]:
        """Each rank scores whole groups, as a reward function may compare their completions."""
        attempts = []
        for start in own_share(range(0, len(rollouts), group_size)):
            for rollout in rollouts[start : start + group_size]:
                attempts.append(Attempt(self.sampler.prompts[rollout.prompt].problem, rollout.text, rollout.finished))
        parts = collectives.on_every_rank(lambda: self.rewards.score(attempts))
        return [score for part in parts for score in part]

    def _replacements(self, groups: Mapping[int, Group], step: int, refill_round: int) -> dict[int, int]:
        """For each group of equal rewards, another prompt. It has the same source, so a mixture keeps its weights."""
        replacements = {}
        for place, group in groups.items():
            if are_equal(group.rewards):
                numbers = self.sources[self.sampler.prompts[group.rollouts[0].prompt].source]
                random = numpy_generator(self.settings.order_seed, "refill", step, refill_round, place)
                replacements[place] = numbers[random.integers(len(numbers))]
        return replacements

    def rows(self, groups: Sequence[Group]) -> list[Batch]:
        """This rank's share of the completions that have a gradient."""
        settings = self.settings
        examples = self._examples(groups)
        unmasked = [example for example in examples if not self._is_masked(example.rollout)]
        # Without an advantage or a KL penalty, a completion has no gradient and need not be run.
        trained = [example for example in unmasked if example.advantage or settings.kl_weight]

        # It still counts in the divisor. So the trained tokens each carry an equal share of the step's counts.
        tokens = _token_count(unmasked)
        divisors = {"tokens": tokens, "completions": len(examples), "constant": len(examples) * settings.max_tokens}
        trained_tokens = max(1, _token_count(trained))
        shares = {"divisor": divisors[settings.divisor] / trained_tokens, "tokens": tokens / trained_tokens}

        def document(example: Example) -> Batch:
            weight = 1 / len(example.rollout.ids) if settings.divisor == "completions" else 1.0
            return self.sampler.document(example.rollout, weight, advantage=example.advantage, **shares)

        rows = []
        assert settings.seq_len is not None
        for _, group in groupby(own_share(trained), key=lambda example: example.place):
            rows += side_by_side([document(example) for example in group], settings.seq_len)
        return rows or [document(examples[0]).blank()]

    def _examples(self, groups: Sequence[Group]) -> list[Example]:
        by_group = advantages([group.rewards for group in groups], self.settings.scale)
        if self.is_trial:
            noise = numpy_generator(0, "trial").uniform(0.5, 1.5, np.shape(by_group))
            by_group = (by_group + noise).tolist()
        examples = []
        for place, group in enumerate(groups):
            for rollout, advantage in zip(group.rollouts, by_group[place], strict=True):
                examples.append(Example(place, rollout, advantage))
        return examples

    def _is_masked(self, rollout: Rollout) -> bool:
        return self.settings.mask_truncated and not rollout.finished

    def _with_logprobs(self, name: str, model: Model, layout: Layout, batches: list[Batch]) -> list[Batch]:
        results = layout.apply(partial(self.sampler.logprobs, model), batches)
        pairs = zip(batches, results, strict=True)
        return [replace(batch, extras={**batch.extras, name: logprobs.cpu()}) for batch, logprobs in pairs]

    def _teaches(self, group: Group) -> bool:
        all_masked = all(map(self._is_masked, group.rollouts))
        return not all_masked and not are_equal(group.rewards)

    def _warn_if_stuck(self, groups: Sequence[Group], steps: int | None) -> None:
        if self.is_trial or any(map(self._teaches, groups)):
            self._steps_without_advantages = 0
            return
        self._steps_without_advantages += 1
        if self._steps_without_advantages == min(STEPS_BEFORE_WARNING, steps or STEPS_BEFORE_WARNING):
            notice(
                f"Warning: for {self._steps_without_advantages} steps no trained completion has done better than "
                "another of its prompt, so the rewards teach nothing. Read the samples in `treadle report`. If they "
                "are cut short, raise --max-tokens. If all are right or all wrong, change the problems or the reward."
            )

    def measure(self, layout: Layout, rows: Rows, adjust: Callable[[Batch], Batch]) -> dict[str, Tensor]:
        """Answer each held-out prompt greedily."""
        batch = adjust(rows.take(np.arange(len(rows))))
        greedy = self.sampler.with_sampling(temperature=0, loops=batch.loops)
        rollouts = greedy.draw(layout, {(place,): prompt for place, prompt in enumerate(prompt_numbers([batch]))})
        return evaluation_sums(rollouts, self.score(rollouts, group_size=1))

    def for_check(self) -> "Experience":
        """One update, so that the step's gradient is that of the starting weights."""
        settings = replace(self.settings, mask_truncated=False, updates=1)
        return replace(self, settings=settings, sampler=self.sampler.for_check(), is_trial=True)

    def twins(self, job: Job, batch: Batch) -> Sequence[Twin]:
        return [self.sampler.twin(job.model, batch)]


def _token_count(examples: Sequence[Example]) -> int:
    return sum(len(example.rollout.ids) for example in examples)
