"""Generating with a decoder, and scoring text with it."""

import functools
import itertools
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.data.chat import conversations
from treadle.data.chat.targets import messages_of
from treadle.data.packing import Packed
from treadle.data.read.datasets import sources_to_evaluate, sources_to_score
from treadle.data.read.records import Kind, ReadOptions, Record, read_records
from treadle.data.read.sources import Source
from treadle.data.stream import Rows
from treadle.data.tokens.store import open_source, record_files
from treadle.data.windows import Span, check_length, eval_windows
from treadle.errors import InputError, SettingsError, notice
from treadle.generate.generator import Completion, Generator, Request
from treadle.generate.likelihood import Continuation, Likelihood, likelihoods
from treadle.generate.text import TextStream
from treadle.inference.base import LoadedModel
from treadle.inference.completing import Completer
from treadle.inference.evaluating import evaluate_tasks
from treadle.inference.prompts import Prompt, Prompter, Tools, check_takes_tools
from treadle.inference.rows import Scored, every_row, scored_rows, with_lists
from treadle.inference.tasks import Problems, Runtime, open_task
from treadle.objectives.tokens import TokenObjective
from treadle.settings.run import ShapedSettings
from treadle.settings.sampling import Sampling
from treadle.settings.tasks import ProblemSettings
from treadle.settings.values import changed, field_types, flag

LONGEST_DEFAULT_ROW = 2048
WINDOW_WITHOUT_CONTEXT = 2**15
"""The tokens that are scored at once by a model that states no context length, unless it was trained on more."""
KINDS: tuple[Kind, ...] = ("text", "ids", "chat", "pairs")


def pieces_of(growing: Iterable[Completion]) -> Iterator[str]:
    """The text that a completion gains, as it does."""
    length = 0
    for completion in growing:
        if len(completion.text) > length:
            yield completion.text[length:]
            length = len(completion.text)


class LoadedDecoder(LoadedModel):
    @functools.cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer, self.inference_defaults, self.model.vocab_size, self.model.context_length)

    def _prompter_for(self, settings: ShapedSettings) -> Prompter:
        defaults = self.inference_defaults | {"special_tokens": settings.special_tokens}
        return replace(self.prompter, inference_defaults=defaults)

    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """Without a tokenizer, the prompt and the result are ids with spaces between them."""
        generator = self.generator(**sampling)
        request = self._request(prompt, generator.sampling.max_tokens)
        context_length = self.model.context_length
        if context_length is not None and len(request.prompt) > context_length:
            notice(f"The prompt has {len(request.prompt):,} tokens, and the model sees the last {context_length:,}.")
        if self.tokenizer is None:
            return (f" {so_far.ids[-1]}" for so_far in generator.stream(request) if so_far.ids)
        return pieces_of(generator.stream(request))

    def _request(self, prompt: Prompt, max_tokens: int) -> Request:
        if self.tokenizer is None and isinstance(prompt, str):
            words = prompt.replace(",", " ").split()
            if not all(word.isdecimal() for word in words):
                raise SettingsError("This model has no tokenizer. Give the prompt as ids (12 7 9), or add --tokenizer.")
            prompt = [int(word) for word in words]
        return self.prompter.request(prompt, max_tokens)

    def _completer(self, samples: int = 1, tools: Tools = (), **sampling: Any) -> Completer:
        if tools:
            check_takes_tools(self.prompter.template)
        return Completer(self.generator(**sampling), self._request, samples, tools)

    def generate_ids(self, prompt: Sequence[int], **sampling: Any) -> list[int]:
        """The new ids, with the stop id if one was drawn."""
        [completion] = self.generator(**sampling).complete([Request(prompt)])
        return completion.ids

    def generator(self, **sampling: Any) -> Generator:
        chosen = changed(Sampling(), sampling)
        self._check_loops(chosen.loops)
        if chosen.stop and self.tokenizer is None:
            raise SettingsError("--stop is text, and the model has no tokenizer. Name one with --tokenizer.")
        return Generator(self.model, chosen, self.stop_ids(), self.tokenizer, computing=self.computing)

    def stop_ids(self) -> list[int]:
        return self.prompter.stop_ids()

    def as_text(self, ids: Iterable[int]) -> Iterator[str]:
        """A character that spans several tokens comes once it is whole."""
        assert self.tokenizer is not None
        stop_ids = self.stop_ids()
        stream = TextStream(self.tokenizer)
        for token in ids:
            if token not in stop_ids:
                yield stream.add(token)
        yield stream.finish()

    def evaluate(
        self, *data: str | Path, loops: int | None = None, out: str | Path | None = None, **options: Any
    ) -> dict[str, Any]:
        """The loss on text or conversations; the accuracy on multiple choice; with `reward`, that on problems.

        For the last two, `out` names a file for each record's answer and score.
        """
        self._check_loops(loops)
        for_problems = {key: options.pop(key) for key in field_types(ProblemSettings) if key in options}
        problems = changed(ProblemSettings(), for_problems)
        if for_problems and not problems.reward:
            raise SettingsError(f"{flag(next(iter(for_problems)))} is for problems. Add a --reward, or leave it out.")
        settings = self._settings(data, options, seq_len=1)
        sources = sources_to_evaluate(settings)
        read_options = ReadOptions.of(settings)
        if not problems.reward and not _all_multiple_choice(sources, read_options):
            if out is not None:
                raise SettingsError("--out is for multiple choice and for --reward. Use `treadle score --out` here.")
            return self._loss(sources, data, loops, options)

        if "seq_len" in options:
            raise SettingsError("--seq-len is for the loss on text. A task's records are read whole, so leave it out.")
        tasks = [open_task(source, read_options, self._prompter_for(settings), problems) for source in sources]
        if problems.reward and not any(isinstance(task, Problems) for task in tasks):
            raise SettingsError("--reward is for problems, and these records are multiple choice. Leave it out.")
        return evaluate_tasks(tasks, Runtime(self.model, loops=loops, computing=self.computing), out)

    def _loss(
        self, sources: Sequence[Source], data: Sequence[str | Path], loops: int | None, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        seq_len = self.inference_defaults.get("seq_len")
        if not seq_len:
            seq_len = min(self.model.context_length or sys.maxsize, LONGEST_DEFAULT_ROW)
        settings = self._settings(data, options, seq_len)
        check_length(settings.seq_len, self.model.context_length)
        sets = {}
        left_out = 0
        for source in sources:
            sets[source.name], too_long = self._rows(source, settings)
            left_out += too_long
        objective = TokenObjective(self.tokenizer.byte_lengths if self.tokenizer else None)
        figures = self._measure(objective, sets, settings, loops)
        if left_out:
            figures["left_out"] = left_out
        return figures

    def score(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        return map(with_lists, super().score(*data, loops=loops, **options))

    def score_rows(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[Scored]:
        """The log-probabilities come as an `array`, which takes a quarter of a list's memory."""
        self._check_loops(loops)
        settings = self._settings(data, options, seq_len=1)  # unused: each record is read whole
        rows = every_row(sources_to_score(settings), ReadOptions.of(settings, *KINDS))
        score = functools.partial(self._score, self._prompter_for(settings), loops=loops)
        return scored_rows(rows, score, ["logprobs"])

    def _score(self, prompter: Prompter, records: Sequence[Record], loops: int | None) -> Iterator[dict[str, Any]]:
        texts = {}
        errors = {}
        for number, record in enumerate(records):
            try:
                texts[number] = array("I", _ids(record, prompter))
            except SettingsError:
                raise
            except InputError as error:
                errors[number] = str(error)
        logprobs = self._logprobs(list(texts.values()), loops)
        for number in range(len(records)):
            if number in errors:
                yield {"error": errors[number]}
            else:
                yield {"logprobs": next(logprobs)}

    def logprobs(self, ids: Sequence[int], loops: int | None = None) -> list[float]:
        """Of each token after the first. A text longer than the context is read in windows that overlap by half."""
        return next(self._logprobs([ids], loops)).tolist()

    def _logprobs(self, texts: Sequence[Sequence[int]], loops: int | None) -> Iterator[array]:
        window = self.model.context_length
        if window is None:
            window = max(WINDOW_WITHOUT_CONTEXT, self.inference_defaults.get("seq_len") or 0)
        windows = itertools.chain.from_iterable(_windows(ids, window) for ids in texts)
        scores = self.likelihoods(windows, loops)
        for ids in texts:
            logprobs = array("d")
            while len(logprobs) < len(ids) - 1:
                logprobs.extend(next(scores).logprobs)
            yield logprobs

    def likelihoods(self, continuations: Iterable[Continuation], loops: int | None = None) -> Iterator[Likelihood]:
        self._check_loops(loops)
        return likelihoods(self.model, continuations, loops=loops, computing=self.computing)

    def _rows(self, source: Source, settings: ShapedSettings) -> tuple[Rows, int]:
        """The rows, and how many examples were too long for them."""
        options = ReadOptions.of(settings, *KINDS)
        files = record_files(source)
        if files:
            first_record = next(read_records(files, replace(options.for_source(source), pieces=True)))
            if first_record.kind in conversations.KINDS:
                return self._conversation_rows(source, settings)
        spans = []
        for tokens in open_source(source, self.tokenizer, options):
            tokens.check_vocabulary(self.model.vocab_size)
            if self.inference_defaults.get("eos_id") is not None:
                tokens = replace(tokens, eos_id=self.inference_defaults["eos_id"])
            spans.append(Span.whole(tokens))
        return eval_windows(spans, settings.seq_len, self.inference_defaults.get("isolate_documents", True)), 0

    def _conversation_rows(self, source: Source, settings: ShapedSettings) -> tuple[Rows, int]:
        options = ReadOptions.of(settings, *conversations.KINDS)
        limit = settings.seq_len
        if settings.seq_len == self.inference_defaults.get("seq_len"):
            # No other length was asked for. Keep all that the model can take, unless its run dropped examples too.
            limit = self.inference_defaults.get("max_example_len", sys.maxsize)
        limit = min(limit, self.model.context_length or limit)
        examples = conversations.open_conversations(source, self._prompter_for(settings).template, options, limit)
        kept = examples.usable(limit).documents
        counts, dropped = conversations.count_dropped([examples], limit)
        advice = " A longer --seq-len keeps more, up to the model's context." if counts["too_long"] else ""
        if not len(kept):
            raise InputError(f"{source.name} has no example left to score: dropped {dropped}.{advice}")
        if dropped:
            notice(f"Scoring {len(kept):,} examples of {source.name}; dropped {dropped}.{advice}")
        if self.tokenizer is not None and self.tokenizer.size > self.model.vocab_size:
            for start, length in zip(kept.starts, kept.lengths, strict=True):
                self.prompter.in_vocabulary(kept.ids[start : start + length].tolist())
        return Packed(kept, max(settings.seq_len, int(kept.lengths.max()))), counts["too_long"]


def _ids(record: Record, prompter: Prompter) -> list[int]:
    if record.kind == "ids":
        return prompter.in_vocabulary(record.fields["input_ids"])
    if record.kind == "text":
        return prompter.text_ids(record.fields["text"])
    template = prompter.template.with_variables(record.fields.get("chat_template_kwargs"))
    return prompter.in_vocabulary(template.ids(messages_of(record), record.fields.get("tools")))


def _windows(ids: Sequence[int], window: int) -> Iterator[Continuation]:
    """Sliding windows that score each token once. All but the first begin with half a window of context."""
    done = 0  # tokens that are scored
    while done < len(ids) - 1:
        start = max(0, done - window // 2)
        part = list(ids[start : start + window + 1])
        yield Continuation(part, done - start + 1)
        done = start + len(part) - 1


def _all_multiple_choice(sources: Sequence[Source], options: ReadOptions) -> bool:
    options = replace(options, kinds=("choices", *KINDS), pieces=True)
    choices = []
    for source in sources:
        files = record_files(source)
        if files and next(read_records(files, options.for_source(source))).kind == "choices":
            choices.append(source.name)
    if 0 < len(choices) < len(sources):
        raise InputError(f"{choices[0]} is multiple choice, and other data is not. Evaluate them one after the other.")
    return bool(choices)
