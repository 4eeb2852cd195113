"""Drawing completions from the weights that train, and turning them into rows to train on.

The ranks share out the work, and then each has every result. So what follows from a step's completions, such as their
advantages, is the same on any layout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from treadle import collectives
from treadle.batch import Batch
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.generate.generator import Generator, Request
from treadle.job import Twin
from treadle.models.base import Model
from treadle.ops.logprobs import token_logprobs
from treadle.ops.loss import Head
from treadle.parallel.layout import Layout
from treadle.recipes.shared.prompts import Prompt, prompt_numbers
from treadle.settings.sampling import Sampling

T = TypeVar("T")

CHECKED_TOKENS = 16
"""`check` draws many times, so its completions are no longer than this."""


class Rollout(NamedTuple):
    """A completion as it was drawn. Its ids are trained on, and its text is never tokenized again."""

    prompt: int
    """The prompt's number."""
    ids: np.ndarray
    """With the end id, if one was drawn."""
    logprobs: np.ndarray
    text: str
    finished: bool


def own_share(items: Sequence[T]) -> Sequence[T]:
    """This rank's consecutive part."""
    rank, ranks = collectives.rank(), collectives.ranks()
    return items[len(items) * rank // ranks : len(items) * (rank + 1) // ranks]


def step_prompts(batches: Sequence[Batch]) -> list[int]:
    """The numbers of the whole step's prompts in their order, from each rank's rows."""
    return [number for part in collectives.gather(prompt_numbers(batches)) for number in part]


@dataclass(frozen=True)
class Sampler:
    """Draws completions of the run's prompts, and gives their log-probabilities under the same distribution."""

    prompts: Sequence[Prompt]
    sampling: Sampling
    stop_ids: Sequence[int] = ()
    tokenizer: Tokenizer | None = None

    @property
    def vocab_size(self) -> int | None:
        """No id beyond it is drawn, however large the model's head."""
        return self.tokenizer.size if self.tokenizer else None

    def with_sampling(self, **changes: float | None) -> "Sampler":
        return replace(self, sampling=replace(self.sampling, **changes))  # type: ignore[arg-type]

    def for_check(self) -> "Sampler":
        return self.with_sampling(max_tokens=min(self.sampling.max_tokens, CHECKED_TOKENS))

    def draw(self, layout: Layout, wanted: Mapping[tuple[object, ...], int]) -> list[Rollout]:
        """A completion for each entry, whose key names its random stream and whose value is the prompt's number."""
        own = own_share(list(wanted.items()))
        requests = [Request(self.prompts[number].ids.tolist(), key) for key, number in own]

        def complete(model: Model) -> list[Rollout]:
            generator = Generator(model, self.sampling, self.stop_ids, self.tokenizer, layout.inference_memory())
            rollouts = []
            for (_, number), drawn in zip(own, generator.complete(requests), strict=True):
                ids = np.array(drawn.ids, np.int32)
                rollouts.append(Rollout(number, ids, np.array(drawn.logprobs, np.float32), drawn.text, drawn.finished))
            return rollouts

        with layout.inference() as model:
            parts = collectives.on_every_rank(lambda: complete(model))
        return [rollout for part in parts for rollout in part]

    def document(self, rollout: Rollout, weight: float = 1.0, **values: float) -> Batch:
        """One row, whose targets are the completion. Each of `values` becomes an extra, at each target."""
        prompt = self.prompts[rollout.prompt].ids
        ids = torch.from_numpy(np.concatenate([prompt, rollout.ids])).long()[None]
        positions = torch.arange(ids.shape[1] - 1)[None]  # the last token is only a target
        is_target = (positions >= len(prompt) - 1).float()
        extras = {name: value * is_target for name, value in values.items()}
        extras["drawn"] = torch.from_numpy(np.pad(rollout.logprobs, (len(prompt) - 1, 0)))[None]
        return Batch(
            tokens=ids[:, :-1],
            targets=ids[:, 1:],
            weights=weight * is_target,
            documents=torch.zeros_like(positions),
            positions=positions,
            extras=extras,
            begin_alike=True,
        )

    def logprobs(self, model: Model, batch: Batch, hidden: Tensor | None = None) -> Tensor:
        """[B, T] of each target, under the distribution that this draws from, and 0 elsewhere."""
        if hidden is None:
            hidden = model(batch).hidden
        head = cut_head(model.head(), self.vocab_size)
        return token_logprobs(hidden, head, batch.targets, batch.weights, self.sampling.temperature)

    def twin(self, model: Model, batch: Batch) -> Twin:
        is_target = batch.weights > 0
        trained = self.logprobs(model, batch)[is_target]
        description = f"log-probabilities of {len(trained)} tokens as they were drawn, and as they are trained"
        return Twin("drawing", batch.extras["drawn"][is_target], trained, description)


def cut_head(head: Head, vocab_size: int | None) -> Head:
    """Without the rows that pad it beyond the tokenizer's size."""
    if vocab_size is None or len(head.weight) <= vocab_size:
        return head
    bias = None if head.bias is None else head.bias[:vocab_size]
    return Head(head.weight[:vocab_size], bias, head.cap)


def side_by_side(documents: Sequence[Batch], seq_len: int) -> list[Batch]:
    """The completions of one prompt in as few rows as hold them. No cut divides a row, so they share the prompt."""
    rows: list[list[Batch]] = []
    room = 0
    for document in documents:
        length = document.tokens.shape[1]
        if length > room:
            rows.append([])
            room = seq_len
        number = torch.full_like(document.documents, len(rows[-1]))
        rows[-1].append(replace(document, documents=number, groups=torch.zeros_like(number)))
        room -= length
    return [Batch.joined(row, dim=1) for row in rows]


def drawing_figures(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The entropy is estimated from the drawn tokens, as minus their mean log-probability."""
    tokens = sum(len(rollout.ids) for rollout in rollouts)
    return {
        "completion_length": tokens / len(rollouts),
        "unfinished": sum(not rollout.finished for rollout in rollouts) / len(rollouts),
        "entropy": -sum(float(rollout.logprobs.sum()) for rollout in rollouts) / tokens,
    }


def as_sample(prompt: Prompt, rollout: Rollout) -> dict[str, object]:
    """For the step's line of metrics, from which `report` shows it."""
    question = prompt.problem.prompt[-1]["content"] if prompt.problem.prompt else ""
    return {"prompt": question, "completion": rollout.text, "finished": rollout.finished}
