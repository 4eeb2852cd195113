"""Drawing tokens for many prompts at once. A sequence that ends gives its row of the cache to the next prompt."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.generate.drawing import draw
from treadle.generate.rows import CacheRows, Prefix
from treadle.generate.text import TextStream
from treadle.models.base import Model
from treadle.seeds import numpy_generator
from treadle.settings.sampling import Sampling

SPARE_SLOTS = 256
"""The cache starts with room for this many new tokens, as most sequences end long before a generous limit."""


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    key: tuple[object, ...] = (0, 0)
    """With the seed, it names this sequence's random stream: (step, prompt number, sample number), say."""
    max_tokens: int | None = None
    """In place of that of `Sampling`."""
    continues_text: bool = False
    """The new text is decoded as the rest of the prompt's, so it may begin with a space. A reply is not."""
    stop_ids: Collection[int] = ()
    """Beside those of the generator."""
    keep_special: bool = False
    """Special tokens are written out in the text, as the markers of a tool call must be."""


@dataclass
class Completion:
    request: Request
    ids: list[int] = field(default_factory=list)
    """The new tokens, with the stop id if one was drawn."""
    logprobs: list[float] = field(default_factory=list)
    """Of each of them, under logits / temperature."""
    text: str = ""
    """Without the stop id or the stop string. Empty if the generator has no tokenizer."""
    finished: bool = False
    """It ended at a stop id or a stop string, and not for lack of tokens."""


@dataclass
class Generator:
    """Completes requests with continuous batching.

    The model must be in evaluation mode. For one that is being trained, see `Layout.inference`.
    """

    model: Model
    sampling: Sampling
    stop_ids: Collection[int] = ()
    tokenizer: Tokenizer | None = None
    """It gives the text, and no id beyond its vocabulary is drawn."""
    memory: int | None = None
    """Spare bytes on the device, from which the batch is sized. By default, all that the weights leave."""
    prefix: Prefix | None = None
    """What comes before every prompt."""
    computing: Callable[[], AbstractContextManager] = nullcontext
    """Entered around each step, and never across a yield: autocast, say."""

    def complete(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """A completion for each request, in their order. Requests are read only as there is room for them.

        Once a text is longer than the model's context, the model sees its last tokens.
        """
        ended: dict[int, Completion] = {}
        next_number = 0
        for sequence in self._run(requests):
            if sequence.ended:
                ended[sequence.number] = sequence.completion
            while next_number in ended:
                yield ended.pop(next_number)
                next_number += 1

    def stream(self, request: Request) -> Iterator[Completion]:
        """One completion, again after each token that it gains."""
        for sequence in self._run([request]):
            yield sequence.completion

    def _run(self, requests: Iterable[Request]) -> Iterator["_Sequence"]:
        """Yields a sequence whenever it has changed."""
        sequences = (_Sequence(self, number, request) for number, request in enumerate(requests))
        upcoming = next(sequences, None)
        if upcoming is None:
            return
        with self.computing():
            running = _Running(self)
        while upcoming is not None or running.sequences:
            if running.wants_more():
                while upcoming is not None and running.has_room_for(upcoming):
                    if upcoming.ended:  # it may have no tokens at all
                        yield upcoming
                    else:
                        running.sequences.append(upcoming)
                    upcoming = next(sequences, None)
            if running.sequences:
                with self.computing():
                    stepped = running.step()
                yield from stepped


class _Sequence:
    """A request on its way to a completion."""

    def __init__(self, generator: Generator, number: int, request: Request) -> None:
        if not request.prompt:
            raise InputError("The prompt has no tokens. Give some text to continue.")
        sampling = generator.sampling
        self.number = number
        self.completion = Completion(request)
        self.ids = list(request.prompt)
        if generator.prefix is not None:
            self.ids = [*generator.prefix.ids, *self.ids]
        self.max_tokens = sampling.max_tokens if request.max_tokens is None else request.max_tokens
        self.most_slots = len(self.ids) + self.max_tokens - 1  # the last new token is never read
        self.most_slots = min(self.most_slots, generator.model.context_length or self.most_slots)
        self.random = numpy_generator(sampling.seed, "sample", *request.key)
        self.stop_ids = {*generator.stop_ids, *request.stop_ids}
        self.text = None
        if generator.tokenizer is not None:
            after = request.prompt if request.continues_text else ()
            self.text = TextStream(generator.tokenizer, after, sampling.stop, request.keep_special)

    @property
    def ended(self) -> bool:
        return self.completion.finished or len(self.completion.ids) >= self.max_tokens

    def add(self, token: int, logprob: float) -> None:
        completion = self.completion
        self.ids.append(token)
        completion.ids.append(token)
        completion.logprobs.append(logprob)
        completion.finished = token in self.stop_ids
        if self.text is None:
            return
        if not completion.finished:
            completion.text += self.text.add(token)
        if self.ended:
            completion.text += self.text.finish()
        completion.finished |= self.text.stopped


class _Running:
    """The sequences that are being drawn. The nth has row n of the cache, so a step reads it without copying."""

    @torch.inference_mode()
    def __init__(self, generator: Generator) -> None:
        sampling = generator.sampling
        self.sampling = sampling
        self.context_length = generator.model.context_length
        self.sequences: list[_Sequence] = []
        self.rows = CacheRows(
            generator.model,
            loops=sampling.loops,
            use_cache=sampling.cache,
            memory=generator.memory,
            most_rows=sampling.batch_size,
            prefix=generator.prefix,
        )
        self.vocab_size = generator.tokenizer.size if generator.tokenizer else None
        self.head: Any = None

    def _most_slots(self) -> int:
        return max((sequence.most_slots for sequence in self.sequences), default=0)

    def wants_more(self) -> bool:
        """New prompts cost a pass of their own, so they wait until an eighth of the rows are free."""
        return len(self.sequences) <= 7 * self.rows.rows_that_fit(self._most_slots()) // 8

    def has_room_for(self, sequence: _Sequence) -> bool:
        return len(self.sequences) < self.rows.rows_that_fit(max(self._most_slots(), sequence.most_slots))

    @torch.inference_mode()
    def step(self) -> list[_Sequence]:
        """Draw a token for each sequence, and return them all. Those that have ended leave."""
        stepped = list(self.sequences)
        hidden = self._last_hidden()
        if self.head is None:  # some models compute it, and some know it only after a pass
            self.head = self.rows.model.head()
        logits = self.head.logits(hidden)[:, : self.vocab_size]
        tokens, logprobs = draw(logits, self.sampling, [sequence.random for sequence in stepped])
        for sequence, token, logprob in zip(stepped, tokens, logprobs, strict=True):
            sequence.add(token, logprob)
        for row in reversed(range(len(stepped))):
            if stepped[row].ended:
                self._remove(row)
        return stepped

    def _last_hidden(self) -> Tensor:
        """[sequences, D] at each one's last token."""
        cached = {}
        uncached = {}
        for row, sequence in enumerate(self.sequences):
            window = self.context_length or len(sequence.ids)
            if self.rows.uses_cache and len(sequence.ids) <= window:
                cached[row] = sequence
            else:  # past the context every position moves with each token, so nothing in the cache is valid
                uncached[row] = sequence.ids[-window:]

        last = {row: hidden[-1].clone() for row, hidden in self.rows.without_cache(uncached)}
        if cached:
            self._make_room(max(len(sequence.ids) for sequence in cached.values()))
            # A prompt's last token runs with the other sequences' newest, so equal prompts need no pass of their own.
            self.rows.fill({row: sequence.ids[:-1] for row, sequence in cached.items() if not sequence.completion.ids})
            hidden = self.rows.step(list(cached), [sequence.ids[-1:] for sequence in cached.values()])
            last.update(zip(cached, hidden[:, 0], strict=True))
        return torch.stack([last[row] for row in range(len(self.sequences))])

    def _make_room(self, longest: int) -> None:
        rows, slots = self.rows.cache.shape
        if len(self.sequences) > rows or longest > slots:
            slots = min(self._most_slots(), longest + max(longest, SPARE_SLOTS))
            self.rows.resize(len(self.sequences), slots)

    def _remove(self, row: int) -> None:
        """The last sequence moves into the row."""
        last = self.sequences.pop()
        source = len(self.sequences)
        if row == source:
            return
        self.sequences[row] = last
        if source < len(self.rows.lengths):
            self.rows.copy(row, source, int(self.rows.lengths[source]))
