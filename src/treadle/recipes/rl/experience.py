"""What a step of reinforcement learning does before it trains: draw, score, compare, and pack."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import collectives
from treadle.batch import Batch
from treadle.data.stream import Rows
from treadle.errors import notice
from treadle.inference.rewards import Attempt, Rewards, Score
from treadle.job import Job, Preparation, Prepared, Twin, Workload
from treadle.models.base import Model
from treadle.parallel.layout import Layout
from treadle.recipes.rl.advantages import advantages, are_equal, scored
from treadle.recipes.rl.settings import RLSettings
from treadle.recipes.shared.prompts import prompt_numbers
from treadle.recipes.shared.rollouts import (
    Rollout,
    Sampler,
    as_sample,
    drawing_figures,
    own_share,
    side_by_side,
    step_prompts,
)
from treadle.seeds import numpy_generator

STEPS_BEFORE_WARNING = 10


class Group(NamedTuple):
    """The completions of one prompt."""

    rollouts: Sequence[Rollout]
    scores: Sequence[Score]

    @property
    def rewards(self) -> list[float | None]:
        return [score.total for score in self.scores]


class Example(NamedTuple):
    place: int
    """Of its group in the step."""
    rollout: Rollout
    advantage: float


@dataclass
class Experience(Preparation):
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
        groups = self.play(layout, dict(enumerate(step_prompts(batches))), step, attempt=0)
        figures = self._figures(list(groups.values()))  # before any is replaced, which would flatter them
        for attempt in range(1, self.settings.refill + 1):
            replacements = self._replacements(groups, step, attempt)
            if replacements:
                groups |= self.play(layout, replacements, step, attempt)
        if self.settings.refill:
            figures["equal_groups_after_refill"] = statistics.fmean(are_equal(one.rewards) for one in groups.values())
        self._warn_if_stuck(list(groups.values()), layout.settings.steps)

        batches = layout.repack(self.rows(list(groups.values())))
        if self.reference is not None:
            batches = self._with_logprobs("reference", self.reference, layout, batches)
        if self.settings.updates > 1:  # those from drawing may have another precision, which would look like a change
            batches = self._with_logprobs("old", layout.model, layout, batches)
        return Prepared(batches, figures | self._seconds)

    def play(self, layout: Layout, prompts: Mapping[int, int], step: int, attempt: int) -> dict[int, Group]:
        """Draw and score a group for each place in the step. `prompts` has the prompt's number for each."""
        size = self.settings.group_size
        wanted: dict[tuple[object, ...], int] = {}
        for place, prompt in prompts.items():
            wanted |= {(step, attempt, place, number): prompt for number in range(size)}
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

    def _replacements(self, groups: Mapping[int, Group], step: int, attempt: int) -> dict[int, int]:
        """For each group of equal rewards, another prompt. It has the same source, so a mixture keeps its weights."""
        replacements = {}
        for place, group in groups.items():
            if are_equal(group.rewards):
                numbers = self.sources[self.sampler.prompts[group.rollouts[0].prompt].source]
                random = numpy_generator(self.settings.order_seed, "refill", step, attempt, place)
                replacements[place] = numbers[random.integers(len(numbers))]
        return replacements

    def rows(self, groups: Sequence[Group]) -> list[Batch]:
        """This rank's share of the completions that have a gradient."""
        settings = self.settings
        by_group = advantages([group.rewards for group in groups], settings.scale)
        if self.is_trial:
            noise = numpy_generator(0, "trial").uniform(0.5, 1.5, np.shape(by_group))
            by_group = (by_group + noise).tolist()
        examples = []
        for place, group in enumerate(groups):
            examples += [Example(place, *pair) for pair in zip(group.rollouts, by_group[place], strict=True)]
        counted = [one for one in examples if one.rollout.finished or not settings.mask_truncated]
        trained = [one for one in counted if one.advantage or settings.kl_weight]

        tokens = sum(len(one.rollout.ids) for one in counted)
        divisors = {"tokens": tokens, "completions": len(examples), "constant": len(examples) * settings.max_tokens}
        trained_tokens = max(1, sum(len(one.rollout.ids) for one in trained))
        shares = {"divisor": divisors[settings.divisor] / trained_tokens, "tokens": tokens / trained_tokens}

        def document(example: Example) -> Batch:
            weight = 1 / len(example.rollout.ids) if settings.divisor == "completions" else 1.0
            return self.sampler.document(example.rollout, weight, advantage=example.advantage, **shares)

        rows = []
        assert settings.seq_len is not None
        for _, members in groupby(own_share(trained), key=lambda one: one.place):
            rows += side_by_side([document(one) for one in members], settings.seq_len)
        return rows or [document(examples[0]).blank()]

    def _with_logprobs(self, name: str, model: Model, layout: Layout, batches: list[Batch]) -> list[Batch]:
        results = layout.apply(partial(self.sampler.logprobs, model), batches)
        pairs = zip(batches, results, strict=True)
        return [replace(batch, extras={**batch.extras, name: logprobs.cpu()}) for batch, logprobs in pairs]

    def _figures(self, groups: Sequence[Group]) -> dict[str, Any]:
        scores = [score for group in groups for score in group.scores]
        figures: dict[str, Any] = {}
        for name, values in self._reward_columns(scores).items():
            figures[name] = statistics.fmean(values) if values else None
        figures["equal_groups"] = statistics.fmean(are_equal(group.rewards) for group in groups)
        figures["unscored"] = statistics.fmean(score.total is None for score in scores)
        figures |= drawing_figures([rollout for group in groups for rollout in group.rollouts])
        return figures | {"samples": self._samples(groups)}

    def _reward_columns(self, scores: Sequence[Score]) -> dict[str, list[float]]:
        columns = {"reward": scored([score.total for score in scores])}
        if len(self.rewards.rewards) > 1:
            for name in self.rewards.rewards:
                columns[f"reward/{name}"] = scored([score.parts[name] for score in scores])
        return columns

    def _samples(self, groups: Sequence[Group]) -> list[dict[str, object]]:
        """The best and the worst completion of the first group that has both."""
        group = next((one for one in groups if not are_equal(one.rewards)), groups[0])
        values = scored(group.rewards)
        shown = {group.rewards.index(max(values, default=None)), group.rewards.index(min(values, default=None))}
        prompt = self.sampler.prompts[group.rollouts[0].prompt]
        return [
            as_sample(prompt, group.rollouts[number]) | {"reward": group.rewards[number]} for number in sorted(shown)
        ]

    def _warn_if_stuck(self, groups: Sequence[Group], steps: int | None) -> None:
        teaches = self.is_trial
        for group in groups:
            is_trained = any(rollout.finished for rollout in group.rollouts) or not self.settings.mask_truncated
            teaches |= is_trained and not are_equal(group.rewards)
        self._steps_without_advantages = 0 if teaches else self._steps_without_advantages + 1
        if self._steps_without_advantages == min(STEPS_BEFORE_WARNING, steps or STEPS_BEFORE_WARNING):
            notice(
                f"Warning: for {self._steps_without_advantages} steps no trained completion has done better than "
                "another of its prompt, so the rewards teach nothing. Read the samples in `treadle report`. If they "
                "are cut short, raise --max-tokens. If all are right or all wrong, change the problems or the reward."
            )

    def measure(self, layout: Layout, rows: Rows, adjust: Callable[[Batch], Batch]) -> dict[str, Tensor]:
        """Answer each held-out prompt greedily. `PolicyObjective.summarize` reads these sums."""
        batch = adjust(rows.take(np.arange(len(rows))))
        greedy = self.sampler.with_sampling(temperature=0, loops=batch.loops)
        rollouts = greedy.draw(layout, {(place,): prompt for place, prompt in enumerate(prompt_numbers([batch]))})
        columns = self._reward_columns(self.score(rollouts, group_size=1))
        columns["finished"] = [rollout.finished for rollout in rollouts]
        columns["completion_length"] = [len(rollout.ids) for rollout in rollouts]
        sums = {"squares": sum(reward**2 for reward in columns["reward"])}
        for name, values in columns.items():
            sums |= {f"sum/{name}": sum(values), f"count/{name}": len(values)}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in sums.items()}

    def for_check(self) -> "Experience":
        """One update, so that the step's gradient is that of the starting weights."""
        settings = replace(self.settings, mask_truncated=False, updates=1)
        return replace(self, settings=settings, sampler=self.sampler.for_check(), is_trial=True)

    def twins(self, job: Job, batch: Batch) -> Sequence[Twin]:
        return [self.sampler.twin(job.model, batch)]
