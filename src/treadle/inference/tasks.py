"""Tasks: multiple choice, and problems under a reward. `eval` and a run's evaluations both use them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from treadle import collectives
from treadle.data.read.records import ReadOptions, Record, read_records
from treadle.data.read.sources import Source
from treadle.errors import InputError, SettingsError
from treadle.generate.generator import Generator, Request
from treadle.generate.likelihood import Continuation, likelihoods
from treadle.inference.progress import Failures
from treadle.inference.prompts import Prompter, prompt_of
from treadle.inference.rewards import Attempt, Problem, RewardError, Rewards
from treadle.models.base import Model
from treadle.settings.tasks import ProblemSettings


class Runtime(NamedTuple):
    """A model, and how to run it. See `Generator`."""

    model: Model
    memory: int | None = None
    loops: int | None = None
    computing: Callable[[], AbstractContextManager] = nullcontext


@dataclass
class Outcome:
    """Of one record."""

    record: Record
    figures: dict[str, float] = field(default_factory=dict)
    """The task's figures are the means of these. Empty if the record gave no result."""
    details: dict[str, Any] = field(default_factory=dict)
    """What the model answered."""
    error: str | None = None
    reward_failed: bool = False


class Task:
    """The records of one source. Those that the model cannot take are known before it runs."""

    def __init__(self, name: str, records: Sequence[Record]) -> None:
        self.name = name
        self.records = records
        self.prepared: dict[int, Any] = {}
        self.errors: dict[int, str] = {}
        failures = Failures()
        for number, record in enumerate(records):
            try:
                self.prepared[number] = self._prepare(record)
            except SettingsError:
                raise
            except InputError as error:
                self.errors[number] = str(error)
            failures.note(record.place, self.errors.get(number))
        if not self.prepared:
            raise InputError(f"No record of {name} can be used. The first: {failures.first}")
        failures.report(f"of {name} are left out")

    def _prepare(self, record: Record) -> Any:
        """What the model is to read. Raises `InputError` if it cannot."""
        raise NotImplementedError

    def _solve(self, runtime: Runtime, numbers: Sequence[int]) -> Iterator[Outcome]:
        raise NotImplementedError

    def outcomes(self, runtime: Runtime, numbers: range | None = None) -> Iterator[Outcome]:
        """Of these records, or of all, in order."""
        if numbers is None:
            numbers = range(len(self.records))
        solved = self._solve(runtime, [number for number in numbers if number in self.prepared])
        for number in numbers:
            yield next(solved) if number in self.prepared else Outcome(self.records[number], error=self.errors[number])

    def figures(self, model: Model, memory: int) -> dict[str, Any]:
        """For a run's evaluation. All ranks call this, and share the records."""
        own = range(collectives.rank(), len(self.records), collectives.ranks())

        def solve() -> list[tuple[dict[str, float], str | None]]:
            outcomes = self.outcomes(Runtime(model, memory), own)
            return [(one.figures, one.error if one.reward_failed else None) for one in outcomes]

        results = [result for part in collectives.on_every_rank(solve) for result in part]
        errors = [error for _, error in results if error]
        if errors:  # a figure over the other records could not be compared with those of other steps
            raise RewardError(errors[0])
        return summarize([figures for figures, _ in results])


def summarize(items: Iterable[dict[str, float]]) -> dict[str, Any]:
    """Each figure's mean over the records, and its standard error."""
    columns = defaultdict(list)
    counts = {"items": 0, "left_out": 0}
    for figures in items:
        counts["items" if figures else "left_out"] += 1
        for name, value in figures.items():
            columns[name].append(value)
    summary: dict[str, Any] = {}
    for name, values in columns.items():
        summary[name] = statistics.fmean(values)
        summary[f"{name}_stderr"] = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return summary | counts


class MultipleChoice(Task):
    """The model's answer is the choice that it finds likeliest after the question."""

    def __init__(self, name: str, records: Sequence[Record], prompter: Prompter) -> None:
        self.prompter = prompter
        super().__init__(name, records)

    def _prepare(self, record: Record) -> list[Continuation]:
        fields = record.fields
        context = fields["context"].rstrip() if "context" in fields else f"Question: {fields['question']}\nAnswer:"
        tokenizer = self.prompter.text_tokenizer()
        limit = self.prompter.context_length
        continuations = []
        for choice in fields["choices"]:
            # Joined, because a tokenizer may split a word otherwise at the start of a text.
            encoding = tokenizer.backend.encode(f"{context} {choice}", add_special_tokens=False)
            ids = self.prompter.in_vocabulary(tokenizer.start_ids + encoding.ids)
            within_context = sum(end <= len(context) for _, end in encoding.offsets)
            start = max(1, len(tokenizer.start_ids) + within_context)
            if start >= len(ids):
                raise InputError(f"The choice {choice[:40]!r} has no tokens. Give one that the tokenizer can spell.")
            if limit is not None and len(ids) - 1 > limit:
                raise InputError(
                    f"The question and a choice have {len(ids):,} tokens, which is too long for the model's context "
                    f"of {limit:,}. Shorten them."
                )
            continuations.append(Continuation(ids, start))
        return continuations

    def _solve(self, runtime: Runtime, numbers: Sequence[int]) -> Iterator[Outcome]:
        continuations = (one for number in numbers for one in self.prepared[number])
        scores = likelihoods(
            runtime.model, continuations, loops=runtime.loops, memory=runtime.memory, computing=runtime.computing
        )
        for number in numbers:
            record = self.records[number]
            choices = record.fields["choices"]
            logprobs = [sum(next(scores).logprobs) for _ in choices]
            per_character = [logprob / len(choice) for logprob, choice in zip(logprobs, choices, strict=True)]
            predicted = logprobs.index(max(logprobs))  # a tie goes to the first
            predicted_norm = per_character.index(max(per_character))
            right = record.fields["answer"]
            figures = {"accuracy": float(predicted == right), "accuracy_norm": float(predicted_norm == right)}
            details = {"predicted": predicted, "predicted_text": choices[predicted], "logprobs": logprobs}
            yield Outcome(record, figures, details)


class Problems(Task):
    """The model answers each problem, once or several times, and rewards score what it wrote."""

    def __init__(self, name: str, records: Sequence[Record], prompter: Prompter, settings: ProblemSettings) -> None:
        self.prompter = prompter
        self.rewards = Rewards(settings.reward, settings.reward_weights)
        self.sampling = settings.sampling()
        self.samples = settings.samples
        super().__init__(name, records)

    def _prepare(self, record: Record) -> Request:
        missing = self.rewards.lacks(Problem.of(record))
        if missing:
            raise InputError(f"The record has {missing}. Add it, or name its field with --columns.")
        return self.prompter.request(prompt_of(record), self.sampling.max_tokens)

    def _solve(self, runtime: Runtime, numbers: Sequence[int]) -> Iterator[Outcome]:
        generator = Generator(
            runtime.model,
            replace(self.sampling, loops=runtime.loops),
            self.prompter.stop_ids(),
            self.prompter.tokenizer,
            memory=runtime.memory,
            computing=runtime.computing,
        )
        keys = ((number, sample) for number in numbers for sample in range(self.samples))
        completions = generator.complete(replace(self.prepared[key[0]], key=key) for key in keys)
        for number in numbers:
            problem = Problem.of(self.records[number])
            drawn = [next(completions) for _ in range(self.samples)]
            yield self._judge(self.records[number], [Attempt(problem, one.text, one.finished) for one in drawn])

    def _judge(self, record: Record, attempts: Sequence[Attempt]) -> Outcome:
        details: dict[str, Any] = {"completion": attempts[0].text}
        if self.samples > 1:
            details = {"completions": [attempt.text for attempt in attempts]}
        try:
            scores = self.rewards.score(attempts)
        except RewardError as error:
            return Outcome(record, {}, details, str(error), reward_failed=True)
        totals = [score.total for score in scores if score.total is not None]
        if not totals:
            return Outcome(record, {}, details, "No reward scored it.")

        figures = {"reward": statistics.fmean(totals)}
        if len(self.rewards.rewards) > 1:
            for name in self.rewards.rewards:
                parts = [score.parts[name] for score in scores]
                values = [value for value in parts if value is not None]
                if values:
                    figures[f"reward/{name}"] = statistics.fmean(values)
        if self.samples > 1:
            details["rewards"] = [score.total for score in scores]
            right = sum(score.is_right for score in scores)
            for k in _attempt_counts(self.samples):  # the unbiased estimate of Chen et al. 2021
                figures[f"pass@{k}"] = 1 - math.comb(self.samples - right, k) / math.comb(self.samples, k)
        figures["finished"] = statistics.fmean(attempt.finished for attempt in attempts)
        return Outcome(record, figures, details)


def _attempt_counts(samples: int) -> list[int]:
    """The k of pass@k: the powers of two, those that papers report, and all the samples."""
    counts = {*(2**power for power in range(samples.bit_length())), 5, 10, 100, samples}
    return sorted(count for count in counts if count <= samples)


def open_task(source: Source, options: ReadOptions, prompter: Prompter, problems: ProblemSettings) -> Task:
    options = replace(options, kinds=("choices", "problems"), further_fields=True).for_source(source)
    records = list(read_records(source.files, options))
    for record in records:
        if record.kind != records[0].kind:
            raise InputError(f"{record.place}: {source.name} mixes multiple choice and problems. Give the files apart.")
    if records[0].kind == "choices":
        return MultipleChoice(source.name, records, prompter)
    if not problems.reward:
        raise SettingsError(
            f"{source.name} holds problems, not multiple choice. Say how to score the answers: --reward exact, "
            "number, regex:PATTERN or FILE.py:FUNCTION."
        )
    return Problems(source.name, records, prompter, problems)
