"""The data of a recipe that trains on the model's own completions: prompts, one a row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from treadle.batch import Batch
from treadle.data.chat.templates import Template
from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.sources import Source
from treadle.data.stream import Rows
from treadle.errors import InputError, SettingsError, notice
from treadle.inference.prompts import Prompter, prompt_of
from treadle.inference.rewards import Problem
from treadle.models.folder import ModelFiles
from treadle.recipes.shared.dialogue import (
    check_fits_context,
    dialogue_defaults,
    dialogue_fingerprints,
    grown_holdout,
    open_template,
    with_choices,
    without_empty_parts,
)
from treadle.recipes.shared.job import round_up
from treadle.recipes.shared.length_limits import LONGEST_DEFAULT_EXAMPLE, USUAL_SEQ_LEN, check_few_too_long
from treadle.recipes.shared.splitting import HoldoutRule, Split, find_data, hold_out
from treadle.seeds import numpy_generator
from treadle.settings.dialogue import DialogueSettings
from treadle.storage.fingerprints import digest

S = TypeVar("S", bound=DialogueSettings)

USUAL_BATCH_ROWS = 16
STAND_IN_PROMPTS = 1024
STAND_IN_LENGTH = 64


@dataclass(frozen=True, eq=False)
class Prompt:
    problem: Problem
    ids: np.ndarray
    """Through the chat template, up to where the reply begins."""
    source: str = ""
    content: str = ""
    """A hash of the messages. It does not depend on the model, so neither does what is held out."""


class PromptRows(Rows):
    """A prompt in each row, with no targets. `extras["prompt"]` has its number among all the run's prompts."""

    def __init__(self, prompts: Sequence[Prompt], numbers: range) -> None:
        self.prompts = prompts
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, indices: np.ndarray) -> Batch:
        numbers = [self.numbers[index] for index in indices.tolist()]
        batch = Batch.of_documents([self.prompts[number].ids.tolist() for number in numbers])
        extras = {"prompt": torch.tensor(numbers)[:, None].expand_as(batch.tokens).contiguous()}
        return replace(batch, weights=torch.zeros_like(batch.weights), extras=extras)

    def origin(self, index: int) -> dict[str, Any]:
        return {"row": index, "place": self.prompts[self.numbers[index]].problem.place}


def prompt_numbers(batches: Sequence[Batch]) -> list[int]:
    """Which prompts these rows of `PromptRows` hold. Blank rows hold none."""
    return [number for batch in batches for number in batch.extras["prompt"][batch.real[:, 0], 0].tolist()]


class PromptHoldout(HoldoutRule[list[Prompt]]):
    unit = "prompts"

    def size(self, part: list[Prompt]) -> int:
        return len(part)

    def first(self, part: list[Prompt], count: int) -> list[Prompt]:
        return part[:count]

    def choose(self, name: str, part: list[Prompt], share: float) -> list[Prompt] | None:
        """The distinct prompts with the lowest hashes: at least one, and never the only one."""
        distinct = {prompt.content: prompt for prompt in reversed(part)}
        count = min(max(1, math.floor(round(share * len(distinct), 6))), len(distinct) - 1)
        return [distinct[content] for content in sorted(distinct)[:count]] or None

    def remover(self, evaluated: Sequence[list[Prompt]]) -> Callable[[list[Prompt]], list[Prompt]]:
        held_out = {prompt.content for part in evaluated for prompt in part}
        return lambda part: [prompt for prompt in part if prompt.content not in held_out]


@dataclass(frozen=True, kw_only=True)
class PromptData:
    """A run's prompts, and what follows from them. In a plan or a benchmark without data, they are random."""

    prompts: list[Prompt]
    rows: Split[PromptRows]
    chosen: dict[str, Any]
    """The settings that the data decides."""
    template: Template | None = None
    sources: Split[Source] = field(default_factory=Split)
    facts: dict[str, Any] = field(default_factory=dict)

    def resolved(self, settings: S, init: ModelFiles) -> S:
        return replace(with_choices(settings, init.model), **self.chosen)

    def job_parts(self, settings: DialogueSettings, init: ModelFiles) -> dict[str, Any]:
        """For `make_job`: the tokenizer, the inference defaults and the fingerprints."""
        if self.template is None:
            return {"tokenizer": None, "inference_defaults": {}, "fingerprints": {}}
        tokenizer = self.template.tokenizer
        trained = []
        for rows in self.rows.train.values():
            prompts = [self.prompts[number] for number in rows.numbers]
            trained.append(digest([_fingerprint(prompt) for prompt in prompts]))
        # A row is no longer than this run's completions needed, which says nothing of how the model may be used.
        usual_seq_len = init.inference_defaults.get("seq_len") or max(USUAL_SEQ_LEN, self.chosen["seq_len"])
        return {
            "tokenizer": tokenizer,
            "inference_defaults": dialogue_defaults(settings, init, self.template, usual_seq_len),
            "fingerprints": dialogue_fingerprints(settings, init.model, self.sources, trained, tokenizer),
        }


def _fingerprint(prompt: Prompt) -> str:
    """It covers the whole record, as a reward function may read any field."""
    return digest(prompt.ids.tolist(), prompt.problem.answer, repr(prompt.problem.row))


def read_prompts(
    settings: DialogueSettings,
    opened: ModelFiles,
    context: int | None,
    completions: int = 1,
    lacks: Callable[[Problem], str | None] = lambda problem: None,
) -> PromptData:
    """A prompt and its completion must fit in `context`. `completions` is how many a step samples for each prompt.

    `lacks` returns what a problem would need in order to be scored, such as "no answer", or else None.
    """
    limit = _longest_example(settings, context)
    room = limit - settings.max_tokens
    if room < 1:
        raise SettingsError(
            f"--max-tokens {settings.max_tokens} leaves no room for a prompt, as a prompt and its completion may have "
            f"{limit:,} tokens together. Lower --max-tokens."
        )
    if not settings.has_data:
        stand_ins = _stand_ins(opened.model.vocab_size, min(room, STAND_IN_LENGTH))
        return _as_rows(settings, Split({"random": stand_ins}), completions, limit)

    template = open_template(settings, opened)
    defaults = {
        "template_kwargs": settings.template_kwargs,
        "special_tokens": settings.special_tokens,
        "template_date": settings.template_date,
    }
    prompter = Prompter(template.tokenizer, defaults, opened.model.vocab_size, context_length=None)
    sources = find_data(settings)
    everything = sources.map(lambda source: _read(settings, source, prompter, lacks))
    for name, part in (*everything.train.items(), *everything.held_out.items()):
        _check_lengths(settings, name, part, limit)
    records = sum(map(len, everything.train.values()))
    settings = replace(settings, holdout=grown_holdout(settings, records))
    prompts, dropped = _without_long(settings, hold_out(everything, settings, PromptHoldout()), limit)

    trained = [prompt for part in prompts.train.values() for prompt in part]
    held_out = sum(map(len, prompts.held_out.values()))
    notice(f"Training on {len(trained):,} prompts, and holding out {held_out:,}.")
    facts = {
        "examples": len(trained),
        "dropped": {"too_long": dropped},
        "tokens": sum(len(prompt.ids) for prompt in trained),
        "held_out": held_out,
        "tokenizer": template.tokenizer.name,
    }
    return replace(_as_rows(settings, prompts, completions, limit), template=template, sources=sources, facts=facts)


def _longest_example(settings: DialogueSettings, context: int | None) -> int:
    """The limit on a prompt and its completion together."""
    if settings.max_example_len is None:
        limit = settings.seq_len or LONGEST_DEFAULT_EXAMPLE
        return min(limit, context or limit)
    if context is not None:
        check_fits_context(settings, context)
    return settings.max_example_len


def _stand_ins(vocab_size: int, length: int) -> list[Prompt]:
    rows = numpy_generator(0, "prompts").integers(vocab_size, size=(STAND_IN_PROMPTS, length))
    return [Prompt(Problem([]), ids, "random") for ids in rows]


def _read(
    settings: DialogueSettings, source: Source, prompter: Prompter, lacks: Callable[[Problem], str | None]
) -> list[Prompt]:
    options = ReadOptions.of(settings, "problems", further_fields=True).for_source(source)
    prompts = []
    refusals = []
    for record in read_records(source.files, options):
        problem = Problem.of(record)
        try:
            missing = lacks(problem)
            if missing:
                raise InputError(f"The record has {missing}. Add it, or name its field with --columns.")
            request = prompter.request(prompt_of(record), settings.max_tokens)
        except SettingsError:
            raise
        except InputError as error:
            refusals.append(f"{record.place}: {error}")
            if not settings.skip_bad_records:
                raise InputError(f"{refusals[0]} To pass over such records, add --skip-bad-records.") from error
            continue
        content = digest(record.fields["prompt"], record.fields.get("tools"))
        prompts.append(Prompt(problem, np.array(request.prompt, np.int32), source.name, content))
    if not prompts:
        raise InputError(f"No record of {source.name} can be used. The first: {refusals[0]}")
    if refusals:
        notice(f"Skipped {len(refusals):,} records of {source.name}. The first: {refusals[0]}")
    return prompts


def _check_lengths(settings: DialogueSettings, name: str, source: list[Prompt], limit: int) -> None:
    """Of a whole source. In its small held-out part, the share of long prompts would be a matter of chance."""
    room = limit - settings.max_tokens
    lengths = [len(prompt.ids) for prompt in source]
    if min(lengths) > room:
        raise InputError(
            f"No prompt of {name} leaves room for {settings.max_tokens:,} new tokens: the shortest has "
            f"{min(lengths):,}, and a prompt and its completion may have {limit:,} together. Lower --max-tokens."
        )
    if settings.seq_len is None and settings.max_example_len is None:
        too_long = sum(length > room for length in lengths)
        remedy = f"Lower --max-tokens, or give --max-example-len {limit} to drop them."
        check_few_too_long(name, too_long, len(source), limit, remedy)


def _without_long(
    settings: DialogueSettings, prompts: Split[list[Prompt]], limit: int
) -> tuple[Split[list[Prompt]], int]:
    """The prompts that leave room for a completion, and how many others there are."""
    room = limit - settings.max_tokens
    too_long = [prompt for part in prompts.parts() for prompt in part if len(prompt.ids) > room]
    reason = f"leave no room for {settings.max_tokens:,} new tokens"
    if too_long:
        notice(f"Dropped {len(too_long):,} prompts that {reason} (the first: {too_long[0].problem.place}).")
    fitting = prompts.map(lambda part: [prompt for prompt in part if len(prompt.ids) <= room])
    return without_empty_parts(fitting, f"its prompts {reason}. Lower --max-tokens."), len(too_long)


def _as_rows(settings: DialogueSettings, parts: Split[list[Prompt]], completions: int, limit: int) -> PromptData:
    prompts: list[Prompt] = []

    def numbered(part: list[Prompt]) -> PromptRows:
        prompts.extend(part)
        return PromptRows(prompts, range(len(prompts) - len(part), len(prompts)))

    rows = parts.map(numbered)
    batch_rows = settings.batch_rows or USUAL_BATCH_ROWS
    longest = max(len(prompt.ids) for prompt in prompts) + settings.max_tokens
    # The completions are packed into rows, and those of one prompt share its computation within a row.
    usual = min(USUAL_SEQ_LEN, batch_rows * completions * longest)
    seq_len = settings.seq_len or round_up(max(longest, usual), 128)
    chosen = {
        "seq_len": seq_len,
        "max_example_len": min(limit, seq_len),
        "batch_rows": batch_rows,
        "holdout": settings.holdout,
    }
    return PromptData(prompts=prompts, rows=rows, chosen=chosen)
